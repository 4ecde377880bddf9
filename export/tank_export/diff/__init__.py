"""`tank diff`: what differs between two programs, parameter files or bundles. Only tensors need torch."""
