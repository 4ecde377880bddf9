"""Several copies of a model on Ray Serve."""
