"""Readers of others' files, which `sharktank_like` shares."""
