"""A model as data (its config and checkpoint), and the forward pass that runs it."""
