"""Records the reference that `tank verify` holds a bundle against."""
