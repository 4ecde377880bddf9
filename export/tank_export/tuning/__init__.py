"""`tank tune`: times tile sizes on this GPU. None of it needs IREE."""
