"""Opens a SOURCE as a `Checkpoint`. A new kind of source is one file and one branch in `_read`."""

from __future__ import annotations

import functools
import logging
import os
from dataclasses import replace

from tank_runtime.errors import OptionError, SourceError

from ..fields import read_start
from ..model.checkpoint import Checkpoint
from ..model.tower import Tower
from ..model.traced import TracedConfig
from ..quantize import dequantize
from ..towers import TOWERS
from . import gguf, huggingface, parameter_file, preset
from .gguf import mmproj
from .locate import find_source
from .mmproj_files import beside, is_mmproj
from .source import Source
from .towers import unless_unreadable

_LOG = logging.getLogger(__name__)


def open_source(
    source: str | os.PathLike[str] | Source, rope_theta: float | None = None, widen_to: str | None = None
) -> Checkpoint:
    """Reads the shape and checks every tensor's name and type. Values are read when they are asked for.

    `widen_to` is the dtype of the GGUF tensors that have to be widened.
    """
    source = find_source(source)
    checkpoint = _read(source, widen_to)
    checkpoint = replace(checkpoint, tower=_tower(checkpoint, source))
    if source.code.model_impl == "transformers" and not isinstance(checkpoint.config, TracedConfig):
        raise OptionError(f"--model-impl transformers needs a checkpoint's folder, and {source} is not one.")
    checkpoint = dequantize(checkpoint, checkpoint.dtype, checkpoint.config.unquantized_matrices)
    return _with_theta(checkpoint, rope_theta, source)


def _read(source: Source, widen_to: str | None) -> Checkpoint:
    if source.is_checkpoint_folder:
        return huggingface.read(source)
    if preset.matches(path := source.path):
        return preset.read(path)
    if gguf.matches(path):
        return gguf.read(path, widen_to)
    if parameter_file.matches(path):
        return parameter_file.read(path)
    read_start(path, 0)
    raise SourceError(
        f"{path} is not a file that tank reads. Give a checkpoint's folder (config.json and safetensors "
        "files), a .gguf file, a file from `tank convert` or sharktank, a bundle or a .toml preset."
    )


def _tower(checkpoint: Checkpoint, source: Source) -> Tower | None:
    is_gguf, text_only, named = gguf.matches(source.path), source.code.text_only, source.code.mmproj
    if named and (text_only or not is_gguf):
        raise OptionError("--mmproj needs a GGUF source, and neither --text-only nor --entry-points.")
    if text_only or not is_gguf:
        return None if text_only else checkpoint.tower
    if source.mmproj is None:
        is_seeing = any(checkpoint.config.architecture in kind.families for kind in TOWERS.values())
        if is_seeing and (other := next(filter(is_mmproj, beside(source.path)), None)):
            _LOG.warning("If %s is the tower of %s, give it as --mmproj to read pictures.", other, source)
        return None
    read = functools.partial(mmproj.read, source.mmproj, source.path, checkpoint.config, checkpoint.dtype)
    return read() if named else unless_unreadable(read)


def _with_theta(checkpoint: Checkpoint, theta: float | None, source: Source) -> Checkpoint:
    config = checkpoint.config
    if theta is not None and isinstance(config, TracedConfig):
        raise OptionError("--rope-theta does not apply to a model from transformers. Change its config.json.")
    if theta is not None:
        config = replace(config, rope=replace(config.rope, theta=theta))
        return replace(checkpoint, config=config, assumed_theta=False)
    if checkpoint.assumed_theta:
        _LOG.warning(
            "%s has no RoPE base, so it gets %g, as in sharktank. Give --rope-theta if that is wrong.",
            source,
            config.rope.theta,
        )
    return checkpoint
