"""The engine and the server under load."""
