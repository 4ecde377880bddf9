"""GGUF files. They name tensors as we do. Each matrix keeps its own type, or is widened if that is rare."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
from pathlib import Path

from tqdm import tqdm

from tank_runtime.bundle.file_names import POOLING
from tank_runtime.bundle.pooling import Pooling
from tank_runtime.bundle.sampling import from_gguf_metadata
from tank_runtime.errors import SourceError

from ...fields import Fields, read_start
from ...model.checkpoint import Checkpoint
from ...model.config import ModelConfig
from ...tensor_names import BIAS, WEIGHT
from ..packed import lay_out
from . import layout, reader, settings

_LOG = logging.getLogger(__name__)


def matches(path: Path) -> bool:
    return not path.is_dir() and (path.suffix.lower() == ".gguf" or read_start(path, 4) == reader.MAGIC)


def read(path: Path, dtype: str | None = None) -> Checkpoint:
    """Types without kernels are widened to `dtype`, which by default is the family's 16-bit type."""
    metadata, stored = reader.read(path)
    if not stored:
        raise SourceError(f"{path} has no tensors. It holds a vocabulary only.")
    config, style = settings.read_config(metadata, stored)
    for fused, members in (layout.FUSED if style.fused else layout.OPTIONAL).items():
        _unfuse(stored, config, fused, members)
    _reshape(stored, config)
    dtype = dtype or style.dtype
    tensors = style.join(config, {name: tensor.lazy(dtype) for name, tensor in stored.items()})
    Checkpoint(config, tensors).check(str(path))
    if stray := tensors.keys() - config.tensor_shapes().keys():
        raise SourceError(f"{path} has {min(stray)}, which the model would not use.")
    if rare := [name for name, t in stored.items() if name in tensors and t.is_packed and not t.stays_packed]:
        _LOG.warning(
            "%s holds %s weights, for which tank has no kernels. It widens them to %s: from %s to %s.",
            *(path, ", ".join(sorted({stored[name].kind.name for name in rare})), dtype),
            tqdm.format_sizeof(sum(stored[name].nbytes for name in rare), "B"),
            tqdm.format_sizeof(sum(tensors[name].type.nbytes for name in rare), "B"),
        )
    if not any(tensor.is_packed for tensor in stored.values()):
        dtype = tensors[f"blk.{config.network.cached_layers[0]}.attn_output{WEIGHT}"].type.dtype
    kept = {name: t.packed() if t.stays_packed else t.lazy(dtype) for name, t in stored.items()}
    tensors = style.join(config, kept)
    shuffle = functools.partial(layout.deinterleave, config=config)
    for name in filter(layout.is_rotated, tensors if style.interleaved else ()):
        tensors[name] = tensors[name].shuffled(shuffle)
    tensors, formats = lay_out(tensors)
    pooling = _pooling(metadata, style.architecture)
    assets = {POOLING: pooling.to_json()} if pooling else {}
    sampling = from_gguf_metadata(metadata.values, str(path))
    checkpoint = Checkpoint(config, {}, formats, assets, dtype=dtype, sampling=sampling).with_tensors(tensors)
    checkpoint.check(str(path))
    return checkpoint


def _pooling(metadata: Fields, architecture: str) -> Pooling | None:
    if layout.POOLING_JSON in metadata:
        saved = Fields.from_json(
            metadata.get(layout.POOLING_JSON, str), f"{metadata.where}: {layout.POOLING_JSON}"
        )
        return saved.build(Pooling)
    mode = layout.POOLINGS.get(metadata.get(f"{architecture}.pooling_type", int, 0))
    return Pooling(mode) if mode else None


def _reshape(stored: dict[str, reader.Stored], config: ModelConfig) -> None:
    for name, shape in layout.own_shapes(config).items():
        up, fused = (name.replace("ffn_gate_exps", other) for other in ("ffn_up_exps", "ffn_gate_up_exps"))
        if len(shape) == 3 and fused in stored and not stored.keys() & {name, up}:
            _require_shape(stored[fused], (shape[0], 2 * shape[1], shape[2]))
            stored[name], stored[up] = stored.pop(fused).halves()
        elif (tensor := stored.get(name)) and not tensor.run:
            _require_shape(tensor, shape, (1, *shape))
            stored[name] = dataclasses.replace(tensor, shape=config.tensor_shapes()[name])


def _require_shape(tensor: reader.Stored, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        found, wanted = list(tensor.shape), list(shapes[0])
        raise SourceError(f"{tensor.path}: {tensor.name} is {found}, but the metadata calls for {wanted}.")


def _unfuse(
    stored: dict[str, reader.Stored], config: ModelConfig, fused: str, members: tuple[str, ...]
) -> None:
    """Splits `fused` into `members`. If the file has both, it stays whole, so that an error can name it."""
    for layer, suffix in itertools.product(range(config.layers), (WEIGHT, BIAS)):
        name, parts = f"blk.{layer}.{fused}{suffix}", [f"blk.{layer}.{member}{suffix}" for member in members]
        if (
            name not in stored
            or set(parts) - config.tensor_shapes().keys()
            or stored.keys() & set(parts) - {name}
        ):
            continue
        whole, rows = stored.pop(name), config.output_sizes(members, layer)
        shape = (sum(rows), config.hidden_size) if suffix == WEIGHT else (sum(rows),)
        if whole.shape != shape or (suffix == BIAS and whole.is_packed):
            raise SourceError(
                f"{whole.path}: {name} is {list(whole.shape)} in {whole.kind.name}, but the metadata calls "
                f"for {list(shape)}."
            )
        for part, start, count in zip(parts, itertools.accumulate(rows, initial=0), rows, strict=False):
            stored[part] = whole.rows(start, count)
