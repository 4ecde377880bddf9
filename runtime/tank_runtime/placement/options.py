"""What a user may say about devices, checked before anything is built or loaded."""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import checks
from ..errors import OptionError
from ..machine.drivers import device_named

MOST_STAGES = 64
_UNITS = {
    prefix + binary: (1024 if binary else 1000) ** power
    for power, prefix in enumerate(("", "k", "m", "g", "t"))
    for binary in ("", "i")
}


@dataclass(frozen=True)
class DeviceOptions:
    #: One name for each stage, such as "cuda:1". With none, tank takes as many GPUs as it needs.
    devices: tuple[str, ...] = ()
    #: The layers of each stage, or shares of them.
    layer_split: tuple[int, ...] = ()
    #: How many layers keep their experts in host memory. None stands for as few as let the model fit.
    host_experts: int | None = None
    #: The most bytes to use on each GPU.
    gpu_memory: int | None = None

    @classmethod
    def parse(
        cls, devices: Any = None, layer_split: Any = None, host_experts: Any = None, gpu_memory: Any = None
    ) -> DeviceOptions:
        """Takes Python's values, or the text of a command line."""
        names = tuple(device_named(name).label for name in _items("devices", devices))
        split = tuple(_integer("layer_split", each, 1) for each in _items("layer_split", layer_split))
        if names and split and len(names) != len(split):
            raise OptionError(
                f"layer_split (--layer-split) needs one number for each of the {len(names)} devices, "
                f"and has {len(split)}."
            )
        experts = None if host_experts in (None, "auto") else _integer("host_experts", host_experts, 0)
        return cls(names, split, experts, None if gpu_memory is None else _size(gpu_memory))

    def keywords(self) -> dict[str, Any]:
        """Those of `load` that say the same."""
        return {name: None if value == () else value for name, value in vars(self).items()}


def _spelled(name: str) -> str:
    return f"{name} (--{name.replace('_', '-')})"


def _items(name: str, value: Any) -> Sequence[Any]:
    if value is None:
        return ()
    items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not 0 < len(items) <= MOST_STAGES:
        raise OptionError(f"{_spelled(name)} must be a list of 1 to {MOST_STAGES} items, not {value!r}.")
    return items


def _integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,9}", value):
        value = int(value)
    return checks.integer(_spelled(name), value, least, OptionError)


def _size(value: Any) -> int:
    size = 0
    if isinstance(value, numbers.Integral):
        size = int(value)
    elif match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt]i?|)b?", str(value).strip().lower()):
        size = int(float(match[1]) * _UNITS[match[2]])
    # A bare 24 or 0.9 is surely not meant as bytes.
    if size < 2**20:
        raise OptionError(f"{_spelled('gpu_memory')} must be a size such as 24GiB or 7.5GB, not {value!r}.")
    return size
