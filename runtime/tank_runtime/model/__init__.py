"""The Python interface to a language model."""

from .forward import KVCache
from .interface import Model, language_model
from .loader import load

__all__ = ["KVCache", "Model", "language_model", "load"]
