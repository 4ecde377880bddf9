"""The tokenizer inside a GGUF file, to and from the files of a Hugging Face tokenizer."""

from .reading import assets_from_gguf
from .writing import add_tokenizer

__all__ = ["add_tokenizer", "assets_from_gguf"]
