"""A bundle on disk: its manifest, its files and the memory that it needs."""
