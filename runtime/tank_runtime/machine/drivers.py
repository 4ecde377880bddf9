"""The drivers that tank knows. A new one is a file with a `Driver`, and an entry here."""

from __future__ import annotations

import re

from ..errors import DeviceError, OptionError
from .cpu import Cpu
from .cuda import Cuda
from .driver import Driver
from .hip import Hip

DRIVERS = {driver.name: driver for driver in (Cpu(), Cuda(), Hip())}


def driver_named(name: str) -> Driver:
    if name not in DRIVERS:
        raise DeviceError(f"This release has no driver {name!r}. Upgrade tank, or run `tank compile BUNDLE`.")
    return DRIVERS[name]


def device_named(label: object) -> Driver:
    """Takes "cpu", or a driver's name with or without the index of a GPU. That need not be present."""
    if label == "cpu":
        return DRIVERS[Cpu.name]
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", label) if isinstance(label, str) else None
    if not match or match[1] not in DRIVERS:
        kinds = ", ".join(f"{name}:N" for name, driver in DRIVERS.items() if driver.is_gpu)
        raise OptionError(f"{label!r} is not a device. Give devices (--devices) a list of {kinds} or cpu.")
    return type(DRIVERS[match[1]])(None if match[2] is None else int(match[2]))


def find_gpu() -> str | None:
    """The GPU that `--target auto` builds for."""
    return next(filter(None, (driver.auto_target() for driver in DRIVERS.values() if driver.is_gpu)), None)
