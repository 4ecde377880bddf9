"""Reads the tower of a Hugging Face folder, and holds what other sources of towers share with that."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tank_runtime.bundle.file_names import PROCESSOR_FILES
from tank_runtime.errors import SourceError

from ..fields import Fields
from ..model.checkpoint import check_tensors
from ..model.config import ModelConfig
from ..model.tower import Tower, TowerConfig
from ..tensors import UNQUANTIZED
from ..towers import TOWERS, TowerKind
from ..towers.kind import Naming, Tensors
from .source import Source

_LOG = logging.getLogger(__name__)
_NUMBER = re.compile(r"(?<=\.)\d+")


def take_tower(source: Source, text: ModelConfig, found: Tensors) -> Tower | None:
    """Removes the tower's tensors from `found`. Those of a tower that cannot be read stay there."""
    model_type = source.config.get("model_type", str)
    if (kind := next((each for each in TOWERS.values() if model_type in each.model_types), None)) is None:
        return None
    short = {name: name.removeprefix("model.") for name in found}
    own = {name: key for name, key in short.items() if key.partition(".")[0] in kind.modules}

    def read() -> Tower:
        processor = _processor_settings(source.path)
        config = replace(kind.read_config(source.config, text), **_colours(kind, processor))
        config.check(text, source.config.where)
        tensors = {key: found[name] for name, key in own.items()}
        return Tower(config, named(config, kind.checkpoint, tensors, str(source.path)), processor.values)

    tower = unless_unreadable(read) if own and not source.code.text_only else None
    if tower or source.code.text_only:
        for name in own:
            del found[name]
    return tower


def unless_unreadable(read: Callable[[], Tower]) -> Tower | None:
    """Text needs no tower, so one that cannot be read is only a warning. A picture is then refused."""
    try:
        return read()
    except SourceError as error:
        _LOG.warning("The model will read no pictures. %s", error)
        return None


def named(config: TowerConfig, naming: Naming, tensors: Tensors, where: str) -> Tensors:
    """Gives a source's tensors our names and layouts, and refuses any that are missing or left over."""

    def theirs(name: str) -> str:
        module, _, suffix = name.rpartition(".")
        pattern = module if module in naming.names else _NUMBER.sub("{}", module)
        return naming.names.get(name) or f"{naming.names[pattern].format(*_NUMBER.findall(module))}.{suffix}"

    tensors, names = naming.separate(config, tensors), {name: theirs(name) for name in config.shapes}
    # Their shapes are checked once they are rearranged.
    shapes = {name: tensors[name].type.shape if name in tensors else () for name in names.values()}
    check_tensors(tensors, {name: (shape, UNQUANTIZED) for name, shape in shapes.items()}, where)
    return checked(config, naming.adapt(config, {ours: tensors[name] for ours, name in names.items()}), where)


def checked(config: TowerConfig, tensors: Tensors, where: str) -> Tensors:
    expected = {name: (shape, UNQUANTIZED) for name, shape in config.shapes.items()}
    check_tensors(tensors, expected, f"The tower of {where}")  # type: ignore[arg-type]
    return tensors


def _processor_settings(folder: Path) -> Fields:
    """transformers 5 keeps the image processor's settings inside the processor's, and 4 beside them."""
    files = [Fields.from_file(folder / name) for name in PROCESSOR_FILES if (folder / name).exists()]
    values: dict[str, Any] = {}
    for file in files:
        own = {
            key: value for key, value in file.values.items() if not key.endswith(("_processor", "_extractor"))
        }
        values |= own | file.table("image_processor").values
    if not ((folder / PROCESSOR_FILES[0]).exists() or any("image_processor" in file for file in files)):
        raise SourceError(f"{folder} has no {PROCESSOR_FILES[0]}, which says how to prepare them.")
    return Fields(values, files[0].where)


def _colours(kind: TowerKind, processor: Fields) -> dict[str, Any]:
    """Returns the mean and the deviation that do, on colours from 0 to 1, all that the processor does."""
    factor = 255 * (
        processor.get("rescale_factor", float, 1 / 255) if processor.get("do_rescale", bool, True) else 1
    )
    if factor <= 0:
        raise processor.error("rescale_factor", "must be positive")
    found = {}
    for name, default, neutral in zip(("mean", "std"), kind.colours, (0.0, 1.0), strict=True):
        given = processor.get(f"image_{name}", tuple[float, ...], default)
        given = given if processor.get("do_normalize", bool, kind.normalizes) else (neutral,)
        found[name] = tuple(value / factor for value in given) * (3 if len(given) == 1 else 1)
    return found
