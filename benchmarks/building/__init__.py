"""The time and memory that converting and building take."""
