"""`tank convert` to a GGUF file: the weights and the tokenizer, joined."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sharktank_like.tensors import WIDE
from sharktank_like.writers.gguf import GgufOutput
from tank_runtime.cli.common import flag
from tank_runtime.errors import OptionError, SourceError

from ..disk import atomic
from .gguf_vocabulary import add_tokenizer
from .merging import merge_lora
from .opening import open_model

_OPTIONS = ("gguf_type", "dtype", "rope_theta", "merge_lora")
#: The values of the other options that ask for nothing.
_NEUTRAL = ("keep", "none", "auto", "cpu")


def write_gguf(source: str | os.PathLike[str], path: Path, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in _OPTIONS and value not in _NEUTRAL:
            raise OptionError(
                f"{flag(name)} does not apply to a GGUF file. Choose its type with --gguf-type."
            )
    kind = options.get("gguf_type", options.get("dtype"))
    if options.get("dtype", kind) != kind:
        raise OptionError("--dtype and --gguf-type both set the type of a GGUF file. Give one of them.")
    with atomic.new_file(path) as file:
        checkpoint = open_model(source, options.get("rope_theta"), kind if kind in WIDE else None)
        if not checkpoint.has_weights:
            raise SourceError(f"{source} is a preset and has no weights to convert. Use `tank export`.")
        if "merge_lora" in options:
            checkpoint = merge_lora(checkpoint, {**options, "quant": "none", "dtype": "f32"})
        output, config = GgufOutput(checkpoint, kind or checkpoint.dtype), checkpoint.config
        atomic.require_space(file.parent, output.nbytes, path)
        output.write(
            file,
            lambda writer: add_tokenizer(writer, checkpoint.assets, config.vocab_size, config.eos_token_ids),
        )
