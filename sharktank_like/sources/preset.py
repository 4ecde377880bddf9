"""Presets: TOML files with a model's shape and build options, and no weights."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import tomllib
from pathlib import Path

from torch import Tensor

from tank_runtime.errors import SourceError
from tank_runtime.files.textfiles import read_text

from ..fields import Fields
from ..formats import GROUPED, LM_HEAD_SCHEMES, SCHEMES, WeightFormat
from ..model.checkpoint import Checkpoint
from ..model.tower import Tower
from ..quantize import quantize_blocks, quantize_lm_head, store
from ..tensors import UNQUANTIZED, LazyTensor, TensorType
from .saved_config import read_saved_config, read_saved_tower


def matches(path: Path) -> bool:
    return path.suffix.lower() == ".toml" and not path.is_dir()


def read(path: Path) -> Checkpoint:
    """The tensors have the types that `[weights]` calls for. `[options]` become the build's defaults."""
    try:
        fields = Fields(tomllib.loads(read_text(path)), str(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SourceError(f"{path} is not valid TOML: {error}.") from error
    config = read_saved_config(fields.table("model"))
    tower = read_saved_tower(fields.table("tower"), config) if "tower" in fields else None
    weights, options = fields.table("weights"), fields.table("options")
    dtype = _choice(weights, "dtype", UNQUANTIZED)
    quant = _choice(weights, "quant", ("none", *SCHEMES), "none")
    head_quant = _choice(weights, "head_quant", ("none", *LM_HEAD_SCHEMES), "none")
    fp8 = "fp8_" + _choice(weights, "fp8_format", ("fn", "fnuz"), "fn")
    types = weights.table("types")
    weights.refuse_unread()
    fields.refuse_unread()

    def typed(shapes: dict[str, tuple[int, ...]]) -> dict[str, LazyTensor]:
        load = functools.partial(_no_values, path)
        return {name: LazyTensor(TensorType(shape, dtype), load) for name, shape in shapes.items()}

    checkpoint = Checkpoint(config, typed(config.tensor_shapes()), has_weights=False, dtype=dtype)
    checkpoint = dataclasses.replace(checkpoint, tower=Tower(tower, typed(tower.shapes)) if tower else None)
    if quant != "none":
        checkpoint = quantize_blocks(checkpoint, quant, fp8)
    if head_quant != "none":
        checkpoint = quantize_lm_head(checkpoint, fp8, scheme=head_quant)
    for pattern in types.values:
        storage = _choice(types, pattern, tuple(name for name in GROUPED if GROUPED[name].group))
        if not (names := fnmatch.filter(config.matrices(), pattern)):
            raise types.error(pattern, "matches no matrix")
        checkpoint = store(checkpoint, names, WeightFormat.in_groups(storage))
    return dataclasses.replace(checkpoint, options=options.values)


def _choice(table: Fields, key: str, choices: tuple[str, ...], *default: str) -> str:
    value = table.get(key, str, *default)
    if value not in choices:
        raise table.error(key, f"is {value!r}. Use {', '.join(choices)}")
    return value


def _no_values(path: Path) -> Tensor:
    raise SourceError(f"The preset {path.stem} has no weights. Use a checkpoint.")
