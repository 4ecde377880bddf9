"""Qwen3.5, dense or with experts."""

from .huggingface import FAMILY, SPARSE, multimodal

__all__ = ["FAMILY", "SPARSE", "multimodal"]
