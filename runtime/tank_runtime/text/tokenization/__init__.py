"""Text to tokens and back: vocabularies, their files and their chat templates."""
