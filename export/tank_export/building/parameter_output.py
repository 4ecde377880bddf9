"""`tank convert`: writes a source as one of tank's parameter files, or as a GGUF file."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.sources import parameter_file
from sharktank_like.sources.source import Source
from sharktank_like.tensors import UNQUANTIZED
from sharktank_like.writers.gguf import GgufOutput
from tank_runtime.cli.common import flag
from tank_runtime.errors import OptionError, SourceError

from ..disk import atomic
from .gguf_vocabulary import add_tokenizer
from .heads import own_head, stored_head
from .merging import merge_lora
from .opening import open_model
from .plan import make_plan

_LOG = logging.getLogger(__name__)
_GGUF_OPTIONS = ("gguf_type", "dtype", "rope_theta", "merge_lora")
#: Any other option may have one of these values, since they ask for nothing.
_NEUTRAL = ("keep", "none", "auto", "cpu")


def write_parameter_file(source: Source, path: Path, options: Mapping[str, Any]) -> None:
    if path.suffix.lower() not in (*parameter_file.WRITERS, ".gguf"):
        raise OptionError(
            f"Cannot write {path}: its name must end in {', '.join(parameter_file.WRITERS)} or .gguf."
        )
    write = _write_gguf if path.suffix.lower() == ".gguf" else _write_own_format
    write(source, path, options)
    if own_head(source) or stored_head(source):
        _LOG.warning("A parameter file leaves out the checkpoint's mtp head. `tank build` keeps it.")


def _write_own_format(source: Source, path: Path, options: Mapping[str, Any]) -> None:
    checkpoint = make_plan(source, options, compiled=False).checkpoint
    _require_weights(checkpoint, source)
    with atomic.new_file(path) as file:
        atomic.require_space(file.parent, checkpoint.nbytes, path)
        parameter_file.write(checkpoint, file)
        source.check_unchanged()


def _write_gguf(source: Source, path: Path, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in _GGUF_OPTIONS and value not in _NEUTRAL:
            raise OptionError(
                f"{flag(name)} does not apply to a GGUF file. Choose its type with --gguf-type."
            )
    kind = options.get("gguf_type", options.get("dtype"))
    if options.get("dtype", kind) != kind:
        raise OptionError("--dtype and --gguf-type both set the type of a GGUF file. Give one of them.")
    checkpoint = open_model(source, options.get("rope_theta"), kind if kind in UNQUANTIZED else None)
    _require_weights(checkpoint, source)
    if "merge_lora" in options:
        checkpoint = merge_lora(checkpoint, {**options, "quant": "none", "dtype": "f32"})
    output, config = GgufOutput(checkpoint, kind or checkpoint.dtype), checkpoint.config
    with atomic.new_file(path) as file:
        atomic.require_space(file.parent, output.nbytes, path)
        output.write(
            file,
            lambda writer: add_tokenizer(writer, checkpoint.assets, config.vocab_size, config.eos_token_ids),
        )
        source.check_unchanged()


def _require_weights(checkpoint: Checkpoint, source: Source) -> None:
    if not checkpoint.has_weights:
        raise SourceError(f"{source} is a preset and has no weights to convert. Use `tank export`.")
