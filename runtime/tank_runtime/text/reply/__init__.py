"""Readers of a reply that arrives in pieces: its thoughts, channels and stop strings."""
