"""AMD GPUs, as the HIP runtime that IREE loads sees them. It applies `HIP_VISIBLE_DEVICES` and its kin."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass

from .driver import Driver

LIBRARY = "amdhip64.dll" if os.name == "nt" else "libamdhip64.so"
#: The size of hipDeviceProp_tR0600, which ROCm 6 fixed, and the offsets of `integrated` and `gcnArchName`.
_PROPERTIES_BYTES, _INTEGRATED_AT, _ARCHITECTURE_AT = 1472, 396, 1160
#: The GPUs inside a processor that outrun its cores: MI300A and Ryzen AI Max.
_STRONG_INTEGRATED = ("gfx942", "gfx1151")


@dataclass(frozen=True)
class Gpu:
    #: Its number among the visible GPUs.
    index: int
    #: A name such as "gfx942".
    target: str
    name: str
    #: Whether it is the small GPU of a desktop or laptop processor.
    minor: bool


@functools.cache
def _runtime() -> ctypes.CDLL | None:
    """IREE looks only in `IREE_HIP_DYLIB_PATH` if that is set: folders, or files after "file:"."""
    places = [place for place in os.environ.get("IREE_HIP_DYLIB_PATH", "").split(";") if place]
    files = [place[5:] if place.startswith("file:") else os.path.join(place, LIBRARY) for place in places]
    for file in files or [LIBRARY]:
        with contextlib.suppress(OSError):
            runtime = ctypes.CDLL(file)
            return (
                runtime
                if hasattr(runtime, "hipGetDevicePropertiesR0600") and not runtime.hipInit(0)
                else None
            )
    return None


@functools.cache
def _gpus() -> list[Gpu]:
    runtime, count, found = _runtime(), ctypes.c_int(), []
    if runtime is None or runtime.hipGetDeviceCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        if not runtime.hipGetDevicePropertiesR0600(properties, index):
            # The name may go on with features, as in "gfx942:sramecc+:xnack-".
            target = ctypes.string_at(ctypes.byref(properties, _ARCHITECTURE_AT)).decode().partition(":")[0]
            integrated = ctypes.c_int.from_buffer(properties, _INTEGRATED_AT).value
            minor = bool(integrated) and target not in _STRONG_INTEGRATED
            found.append(Gpu(index, target, properties.value.decode(errors="replace"), minor))
    return found


def gpu(index: int | None = None) -> Gpu | None:
    """Without an index, the one that tank prefers: the first that is not minor, or else the first."""
    found = (each for each in _gpus() if index in (None, each.index))
    return min(found, key=lambda each: each.minor, default=None)


class Hip(Driver):
    name, library, device_file = "hip", "ROCm's libamdhip64.so", "/dev/kfd"
    compiler_flags = ("--iree-hal-target-device=hip", "--iree-rocm-target={target}")
    executable_target, object_kind = ("rocm", "rocm-hsaco-fb"), "hsaco"
    target_prefix, typical_target = "gfx", "gfx942"

    @property
    def label(self) -> str:
        return f"hip:{chosen.index if (chosen := gpu(self.index)) else self.index or 0}"

    def present_target(self) -> str | None:
        return chosen.target if (chosen := gpu(self.index)) else None

    def auto_target(self) -> str | None:
        return chosen.target if (chosen := gpu(self.index)) and not chosen.minor else None

    def description(self) -> str:
        runtime, chosen, version = _runtime(), gpu(self.index), ctypes.c_int()
        assert runtime is not None and chosen is not None
        runtime.hipRuntimeGetVersion(ctypes.byref(version))
        return f"{chosen.name}, HIP {version.value // 10**7}.{version.value // 10**5 % 100}"

    def free_bytes(self) -> int | None:
        runtime, chosen, free, total = _runtime(), gpu(self.index), ctypes.c_size_t(), ctypes.c_size_t()
        if runtime is None or chosen is None or runtime.hipSetDevice(chosen.index):
            return None
        return None if runtime.hipMemGetInfo(ctypes.byref(free), ctypes.byref(total)) else free.value

    def iree_flags(self, threads: int | None, scheduled: bool) -> dict[str, tuple[object, object]]:
        return {"hip_default_index": (chosen.index, 0)} if (chosen := gpu(self.index)) else {}

    def notes(self) -> Iterator[str]:
        if (chosen := gpu(self.index)) and chosen.minor:
            yield f"{chosen.target} is an integrated GPU, so tank uses it only with --target {chosen.target}."
