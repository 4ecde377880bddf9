"""Finds a family by its `model_type`: one of tank's, one that a program registered, or an installed one."""

from __future__ import annotations

from dataclasses import replace
from importlib.metadata import entry_points

from tank_runtime.errors import OptionError, SourceError

from ..fields import Fields
from ..model.config import ModelConfig
from . import FAMILIES
from .family import Family

ENTRY_POINT_GROUP = "tank.families"
#: The families that are not tank's own.
REGISTERED: dict[str, Family] = {}


def register_family(model_type: str, family: Family) -> None:
    """Lets tank read the checkpoints whose config.json has this `model_type`."""
    if model_type in FAMILIES:
        raise OptionError(f"tank has a family for {model_type!r}. Give your model a model_type of its own.")
    if not isinstance(family, Family):
        raise OptionError(f"The family of {model_type!r} must be a Family, not a {type(family).__name__}.")

    def read_config(fields: Fields) -> ModelConfig:
        # A parameter file finds its family again by this name.
        return replace(family.read_config(fields), architecture=model_type)

    REGISTERED[model_type] = replace(family, read_config=read_config)


def find_family(model_type: str) -> Family | None:
    if model_type not in FAMILIES and model_type not in REGISTERED:
        load_installed(name=model_type)
    return FAMILIES.get(model_type) or REGISTERED.get(model_type)


def load_installed(name: str | None = None) -> None:
    """An entry point is named after a `model_type`. It gives a `Family`, or a module that registers one."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if name not in (None, entry.name):
            continue
        try:
            found = entry.load()
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise SourceError(
                f"Cannot load the family {entry.name!r} from {entry.value}: {problem}"
            ) from error
        if isinstance(found, Family):
            register_family(entry.name, found)
