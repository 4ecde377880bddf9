"""The tokenizer of a GGUF file as the files of a Hugging Face tokenizer."""

from __future__ import annotations

import json
import os
from typing import Any

from ....bundle.file_names import CHAT_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG
from ....files.gguf_header import read_metadata
from .ggml import build_tokenizer, has_tokenizer


def assets_from_gguf(path: str | os.PathLike[str]) -> dict[str, bytes]:
    """Returns the file's tokenizer as the files of a Hugging Face folder, or nothing if it has none."""
    metadata = read_metadata(path)
    if not has_tokenizer(metadata):
        return {}
    tokenizer = build_tokenizer(metadata, os.fspath(path))
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.roles}
    templates = tokenizer.templates
    if templates.keys() - {"default"}:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    texts = {
        TOKENIZER: tokenizer.backend.to_str(),
        TOKENIZER_CONFIG: json.dumps(settings, indent=2),
    }
    if "default" in templates:
        texts[CHAT_TEMPLATE] = templates["default"]
    return {name: text.encode() for name, text in texts.items()}
