"""Opens a SOURCE with its tokenizer. That of a GGUF file is for the runtime to read."""

from __future__ import annotations

import os
from dataclasses import replace

import tokenizers

from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.sources import gguf, huggingface
from sharktank_like.sources.locate import locate
from sharktank_like.sources.opening import open_source
from tank_runtime.bundle.file_names import POOLING, TOKENIZER
from tank_runtime.errors import SourceError
from tank_runtime.text.reply.channels import ending_replies, find_marks
from tank_runtime.text.tokenization.gguf import assets_from_gguf
from tank_runtime.text.tokenization.gguf.ggml import END_OF_TURN
from tank_runtime.text.tokenization.loading import tokenizer_from_files


def open_model(
    source: str | os.PathLike[str], rope_theta: float | None = None, widen_to: str | None = None
) -> Checkpoint:
    """As `open_source`, with a GGUF file's tokenizer as its assets. Refuses one that would not load."""
    path = locate(source)
    checkpoint = open_source(path, rope_theta, widen_to)
    if checkpoint.assets.keys() - {POOLING} and not huggingface.matches(
        path
    ):  # That reader has loaded its own.
        tokenizer_from_files(checkpoint.assets, str(path))
    if not gguf.matches(path) or not (assets := assets_from_gguf(path)):
        return checkpoint
    config, tokenizer = checkpoint.config, tokenizers.Tokenizer.from_buffer(assets[TOKENIZER])
    if (size := tokenizer.get_vocab_size()) > config.vocab_size:
        raise SourceError(f"{path} has {size} tokens, but its token_embd has {config.vocab_size} rows.")
    ids = [*config.eos_token_ids, *map(tokenizer.token_to_id, END_OF_TURN)]
    eos = ending_replies([token for token in ids if token is not None], find_marks(tokenizer.token_to_id))
    return replace(checkpoint, config=replace(config, eos_token_ids=eos), assets=checkpoint.assets | assets)
