"""Decides which device holds which layers of a model, and which experts stay in host memory.

It works on sizes alone, so a model can be planned, or refused, before it is downloaded.
"""
