"""The drivers that tank knows. A new one is a file with a `Driver`, and an entry here."""

from __future__ import annotations

from ..errors import DeviceError
from .cpu import Cpu
from .cuda import Cuda
from .driver import Driver
from .hip import Hip

DRIVERS = {driver.name: driver for driver in (Cpu(), Cuda(), Hip())}


def driver_named(name: str) -> Driver:
    if name not in DRIVERS:
        raise DeviceError(f"This release has no driver {name!r}. Upgrade tank, or run `tank compile BUNDLE`.")
    return DRIVERS[name]


def find_gpu() -> str | None:
    """The GPU that `--target auto` builds for."""
    return next(filter(None, (driver.auto_target() for driver in DRIVERS.values() if driver.is_gpu)), None)
