"""Gemma 4."""

from .huggingface import FAMILY, MULTIMODAL

__all__ = ["FAMILY", "MULTIMODAL"]
