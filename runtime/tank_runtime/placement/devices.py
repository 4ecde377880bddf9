"""The devices of this machine that a bundle can run on, and their free memory."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import DeviceError
from ..machine import hardware
from ..machine.driver import Driver
from ..machine.drivers import DRIVERS, device_named
from .options import DeviceOptions
from .plan import Memory

#: Where the system does not say how much is free, nothing is refused.
_UNKNOWN = 2**50


def memory_of(device: Driver, gpu_memory: int | None) -> Memory:
    free = device.free_bytes() if device.present_target() else gpu_memory
    host_free = hardware.host_free_bytes()
    free = _UNKNOWN if free is None else free
    allowed = min(free, gpu_memory) if gpu_memory and device.is_gpu else free
    return Memory(device.label, device.is_gpu, allowed, host_free, withheld=free - allowed)


def memories_of(devices: Sequence[Driver], gpu_memory: int | None) -> list[Memory]:
    """A device that is named twice is asked once, as its free memory may change in between."""
    known = {device: memory_of(device, gpu_memory) for device in set(devices)}
    return [known[device] for device in devices]


def default_device(targets: Sequence[str]) -> Driver:
    """The device for the first of the targets that this machine can run, or else for the first."""
    drivers = [
        each for target in targets for each in DRIVERS.values() if target.startswith(each.target_prefix)
    ]
    if not drivers:
        raise DeviceError(f"This release has no driver for {targets[0]}. Upgrade tank.")
    return next((driver for driver in drivers if driver.target_among(targets)), drivers[0])


def usable(
    options: DeviceOptions, default: Driver, targets: Sequence[str], imagined: bool = False
) -> list[Driver]:
    """The devices that `options` names, or else `default` and the other GPUs that can run a target."""
    devices = [device_named(name) for name in options.devices]
    for device in devices or [default] * imagined:
        if device.present_target() is None and not (imagined and options.gpu_memory):
            present = ", ".join(each.label for each in device.present()) or "none"
            advice = "To plan for it anyway, give --gpu-memory." if imagined else "See `tank doctor`."
            raise DeviceError(
                f"There is no {device.label}: of that kind this machine has {present}. {advice}"
            )
    others = (each for each in default.present() if each.label != default.label)
    return devices or [
        default,
        *(each for each in others if each.auto_target() and each.target_among(targets)),
    ]
