"""Drafters guess the next tokens from a model's own residual streams. A new kind is one file here."""
