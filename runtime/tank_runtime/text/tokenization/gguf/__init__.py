"""The tokenizer inside a GGUF file."""

from .reading import assets_from_gguf

__all__ = ["assets_from_gguf"]
