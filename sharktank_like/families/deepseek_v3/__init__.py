"""DeepSeek V3 and GLM-4.7-Flash."""

from .huggingface import FAMILY, GLM

__all__ = ["FAMILY", "GLM"]
