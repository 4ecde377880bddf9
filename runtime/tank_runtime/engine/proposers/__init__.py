"""Guesses at the next tokens, which one step of the model then checks. A new kind is one file here."""
