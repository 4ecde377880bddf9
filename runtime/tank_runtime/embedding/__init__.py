"""Texts as vectors, and pairs of texts as scores."""

from .encoder import Encoder, is_encoder
from .texts import encode_text
from .vectors import finish_vectors

__all__ = ["Encoder", "encode_text", "finish_vectors", "is_encoder"]
