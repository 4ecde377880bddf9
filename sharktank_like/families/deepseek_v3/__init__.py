"""DeepSeek V3 and GLM-4.7-Flash, and their successors with sparse attention."""

from . import indexed
from .huggingface import FAMILY, GLM

__all__ = ["FAMILY", "GLM", "indexed"]
