"""Measures a bundle: against a recorded run of the eager model, on a text, and for speed."""
