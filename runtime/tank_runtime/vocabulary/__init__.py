"""Tokenizers that come without a tokenizer.json: from a GGUF file, or from a SentencePiece model."""
