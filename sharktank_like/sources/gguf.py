"""GGUF files. They name tensors as we do. Low-bit tensors are widened, each by its own type."""

from __future__ import annotations

import functools
import itertools
import logging
from pathlib import Path

from tqdm import tqdm

from tank_runtime.errors import SourceError

from ..checkpoint import Checkpoint
from ..config import BIAS, WEIGHT, ModelConfig
from ..fields import read_start
from ..gguf_files import layout, reader, settings

_LOG = logging.getLogger(__name__)


def matches(path: Path) -> bool:
    return not path.is_dir() and (path.suffix.lower() == ".gguf" or read_start(path, 4) == reader.MAGIC)


def read(path: Path, dtype: str | None = None) -> Checkpoint:
    """`dtype` is what low-bit tensors become. The default is the family's 16-bit type."""
    metadata, stored = reader.read(path)
    if not stored:
        raise SourceError(f"{path} has no tensors. It holds a vocabulary only.")
    config, style = settings.read_config(metadata, stored)
    # llama.cpp takes a fused q, k and v in every family.
    for fused in layout.FUSED if style.fused else ["attn_qkv"]:
        _unfuse(stored, config, fused)
    dtype = dtype or style.dtype
    tensors = {name: tensor.lazy(dtype) for name, tensor in stored.items()}
    Checkpoint(config, tensors).check(str(path))
    if stray := tensors.keys() - config.plain_shapes().keys():
        raise SourceError(f"{path} has {min(stray)}, which the model would not use.")
    for name in filter(layout.is_rotated, tensors if style.interleaved else ()):
        tensors[name] = tensors[name].map(functools.partial(layout.deinterleave, config=config))
    packed = sorted({tensor.kind.name for tensor in stored.values() if tensor.is_packed})
    if packed:
        before = tqdm.format_sizeof(sum(tensor.nbytes for tensor in stored.values()), "B")
        after = tqdm.format_sizeof(sum(tensor.type.nbytes for tensor in tensors.values()), "B")
        _LOG.warning(
            "%s holds %s weights, which tank widens to %s: from %s to %s, before any --quant.",
            *(path, ", ".join(packed), dtype, before, after),
        )
    own = dtype if packed else tensors["blk.0.attn_q" + WEIGHT].type.dtype
    return Checkpoint(config, {}, dtype=own).with_tensors(tensors)


def _unfuse(stored: dict[str, reader.Stored], config: ModelConfig, fused: str) -> None:
    """A fused tensor beside its own parts stays as it is, and the check of the tensors then names it."""
    members = layout.FUSED[fused]
    for layer, suffix in itertools.product(range(config.layers), (WEIGHT, BIAS)):
        name, parts = f"blk.{layer}.{fused}{suffix}", [f"blk.{layer}.{member}{suffix}" for member in members]
        if name not in stored or stored.keys() & set(parts) - {name}:
            continue
        whole, rows = stored.pop(name), config.outputs(members)
        shape = (sum(rows), config.hidden_size) if suffix == WEIGHT else (sum(rows),)
        if whole.shape != shape or (suffix == BIAS and whole.is_packed):
            raise SourceError(
                f"{whole.path}: {name} is {list(whole.shape)} in {whole.kind.name}, but the metadata calls "
                f"for {list(shape)}."
            )
        for part, start, count in zip(parts, itertools.accumulate(rows, initial=0), rows, strict=False):
            stored[part] = whole.rows(start, count)
