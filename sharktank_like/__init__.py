"""Torch models, number formats, and checkpoint readers and writers. Everything here runs eagerly."""
