"""Finds and reads whatever a user names as SOURCE. `locate` must import without torch, so this is empty."""
