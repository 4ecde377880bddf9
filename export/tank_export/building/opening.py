"""Opens a SOURCE for a build, together with its tokenizer."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

import tokenizers
from torch import Tensor

from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.sources import gguf
from sharktank_like.sources.locate import find_source
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Source
from sharktank_like.tensors import LazyTensor
from sharktank_like.towers import TOWERS
from tank_runtime.bundle.file_names import DENSE, POOLING, TOKENIZER
from tank_runtime.errors import SourceError
from tank_runtime.text.reply.channels import ending_replies, find_marks
from tank_runtime.text.tokenization.gguf import assets_from_gguf
from tank_runtime.text.tokenization.gguf.ggml import END_OF_TURN
from tank_runtime.text.tokenization.loading import tokenizer_from_files


def open_model(
    source: str | os.PathLike[str] | Source, rope_theta: float | None = None, widen_to: str | None = None
) -> Checkpoint:
    """As `open_source`, with a GGUF file's tokenizer as its assets. Refuses one that would not load."""
    source = find_source(source)
    checkpoint, path = _guarded(open_source(source, rope_theta, widen_to), source), source.path
    # The reader of checkpoint folders has loaded the tokenizer already.
    if checkpoint.assets.keys() - {POOLING, DENSE} and not source.is_checkpoint_folder:
        tokenizer_from_files(checkpoint.assets, str(path))
    if not gguf.matches(path) or not (assets := assets_from_gguf(path)):
        return checkpoint
    config, tokenizer = checkpoint.config, tokenizers.Tokenizer.from_buffer(assets[TOKENIZER])
    if (size := tokenizer.get_vocab_size()) > config.vocab_size:
        raise SourceError(f"{path} has {size} tokens, but its token_embd has {config.vocab_size} rows.")
    ids = [*config.eos_token_ids, *map(tokenizer.token_to_id, END_OF_TURN)]
    eos = ending_replies([token for token in ids if token is not None], find_marks(tokenizer.token_to_id))
    if (tower := checkpoint.tower) and (
        token := tokenizer.token_to_id(TOWERS[tower.config.architecture].token)
    ):
        checkpoint = replace(checkpoint, tower=replace(tower, config=tower.config.with_token(token)))
    return replace(checkpoint, config=replace(config, eos_token_ids=eos), assets=checkpoint.assets | assets)


def _guarded(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """Checks the source at each read, since a folder that is swapped and put back shows no trace later."""

    def load(tensor: LazyTensor) -> Tensor:
        try:
            return tensor.load()
        finally:
            source.check_unchanged(look_for_new_files=False)

    def guarded(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        return {name: LazyTensor(t.type, functools.partial(load, t)) for name, t in tensors.items()}

    tower = checkpoint.tower and replace(checkpoint.tower, tensors=guarded(checkpoint.tower.tensors))
    return replace(checkpoint, tensors=guarded(checkpoint.tensors), tower=tower)
