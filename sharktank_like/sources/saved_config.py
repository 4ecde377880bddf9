"""The config in a parameter file or a preset, which holds the fields of its family's class."""

from __future__ import annotations

from ..families import FAMILIES
from ..families.registry import find_family
from ..fields import Fields
from ..model.config import ModelConfig
from ..model.tower import TowerConfig
from ..model.traced import PREFIX, TracedConfig
from ..towers import TOWERS
from .migrations import flagged


def read_saved_config(table: Fields) -> ModelConfig:
    if (name := table.get("architecture", str)).startswith(PREFIX):
        cls: type[ModelConfig] = TracedConfig
    elif family := find_family(name):
        cls = family.config_class
    else:
        advice = f"Install the package that has this family, or use {', '.join(FAMILIES)}"
        raise table.error("architecture", f"is {name!r}. {advice}")
    if cls is not TracedConfig and flagged.has_flags(table, cls):
        return flagged.read_flagged(table, cls)
    config: ModelConfig = table.build(cls)
    config.check(table.where)
    return config


def read_saved_tower(table: Fields, text: ModelConfig) -> TowerConfig:
    if (kind := table.get("architecture", str)) not in TOWERS:
        raise table.error("architecture", f"is {kind!r}. Supported: {', '.join(TOWERS)}")
    config: TowerConfig = table.build(TOWERS[kind].config_class)
    config.check(text, table.where)
    return config
