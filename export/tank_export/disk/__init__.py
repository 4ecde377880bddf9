"""Where tank writes, and how its output appears whole or not at all."""
