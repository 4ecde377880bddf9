"""Writes a checkpoint in the file formats that tank and other tools read."""
