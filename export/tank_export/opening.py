"""Opens a SOURCE with its tokenizer, in whichever form the source holds one."""

from __future__ import annotations

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from sharktank_like.checkpoint import Checkpoint
from sharktank_like.locate import locate
from sharktank_like.sources import open_source
from tank_runtime.errors import SourceError
from tank_runtime.tokenizer import SENTENCEPIECE_FILE, Tokenizer, load_tokenizer
from tank_runtime.vocabulary import ggml
from tank_runtime.vocabulary.gguf_metadata import is_gguf, read_metadata


def open_model(source: str | os.PathLike[str], rope_theta: float | None = None) -> Checkpoint:
    """As `open_source`, but the tokenizer of a GGUF file or a tokenizer.model becomes a tokenizer.json."""
    path = locate(source)
    checkpoint = open_source(path, rope_theta)
    config = checkpoint.config
    if is_gguf(path) and ggml.has_tokenizer(metadata := read_metadata(path)):
        tokenizer = ggml.build_tokenizer(metadata, str(path))
        if (size := tokenizer.backend.get_vocab_size()) > config.vocab_size:
            raise SourceError(f"{path} has {size} tokens, but its token_embd has {config.vocab_size} rows.")
        endings = [tokenizer.roles.get("eos_token"), *ggml.END_OF_TURN]
    elif not checkpoint.assets and (path / SENTENCEPIECE_FILE).exists():
        tokenizer = load_tokenizer(path)
        endings = [tokenizer.roles.get("eos_token")]
    else:
        return checkpoint
    ids = [*config.eos_token_ids, *map(tokenizer.backend.token_to_id, filter(None, endings))]
    eos = tuple(dict.fromkeys(token for token in ids if token is not None and token < config.vocab_size))
    return replace(checkpoint, config=replace(config, eos_token_ids=eos), assets=_assets(tokenizer))


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in checkpoint.assets.items():
            (Path(folder) / name).write_bytes(data)
        return load_tokenizer(folder)


def _assets(tokenizer: Tokenizer) -> dict[str, bytes]:
    templates = [{"name": name, "template": source} for name, source in tokenizer.templates.items()]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.roles}
    texts = {
        "tokenizer.json": tokenizer.backend.to_str(),
        "tokenizer_config.json": json.dumps(settings | {"chat_template": templates or None}, indent=2),
    }
    if "default" in tokenizer.templates:
        texts["chat_template.jinja"] = tokenizer.templates["default"]
    return {name: text.encode() for name, text in texts.items()}
