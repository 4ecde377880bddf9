"""NVIDIA GPUs, as the CUDA driver that IREE loads sees them."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Iterator

from .driver import Driver

#: Bundles for these hold machine code, which loads at once and runs on nothing else. Those for other NVIDIA
#: targets hold PTX, which the driver translates on first use, for that GPU or any later one.
MACHINE_CODE_TARGETS = ("sm_90", "sm_120")
_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76  # CUdevice_attribute


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    return library if library.cuInit(0) == 0 else None


@functools.cache
def _context(index: int) -> ctypes.c_void_p | None:
    """The primary context, which IREE uses too. It is kept, since making it takes most of a second."""
    library, context = _library(), ctypes.c_void_p()
    failed = library is None or library.cuDevicePrimaryCtxRetain(ctypes.byref(context), index)
    return None if failed else context


def version() -> tuple[int, int]:
    """The version of CUDA that NVIDIA's driver offers."""
    library, number = _library(), ctypes.c_int()
    assert library is not None
    library.cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000, number.value % 1000 // 10


class Cuda(Driver):
    name, library, device_file = "cuda", "NVIDIA's libcuda.so", "/dev/nvidiactl"
    # IREE's own code is PTX that any later GPU runs. It knows no sm_90.
    compiler_flags = ("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80")
    executable_target, object_kind = ("cuda", "cuda-nvptx-fb"), "ptx"
    target_prefix, typical_target, runs_in_order = "sm_", "sm_90", True

    def present_target(self) -> str | None:
        library, major, minor = _library(), ctypes.c_int(), ctypes.c_int()
        if library is None or library.cuDeviceGetAttribute(
            ctypes.byref(major), _COMPUTE_MAJOR, self.index or 0
        ):
            return None
        library.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_MINOR, self.index or 0)
        return f"sm_{major.value}{minor.value}"

    def auto_target(self) -> str | None:
        present = self.present_target()
        return present if present and self.can_run("sm_80", present) else None

    def can_run(self, target: str, present: str) -> bool:
        return target == present or (
            target not in MACHINE_CODE_TARGETS and int(present[3:]) >= int(target[3:])
        )

    def description(self) -> str:
        library, name = _library(), ctypes.create_string_buffer(256)
        assert library is not None
        library.cuDeviceGetName(name, len(name), self.index or 0)
        return "{}, driver for CUDA {}.{}".format(name.value.decode(), *version())

    def free_bytes(self) -> int | None:
        library, free, total = _library(), ctypes.c_size_t(), ctypes.c_size_t()
        self.enter()
        if library is None or library.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
            return None
        return free.value

    def iree_flags(self, threads: int | None, scheduled: bool) -> dict[str, tuple[object, object]]:
        # With streams off, a reusable command buffer is a CUDA graph.
        return {
            "cuda_async_allocations" if scheduled else "cuda_use_streams": ("false", "true"),
            "cuda_default_index": (self.index or 0, 0),
            "cuda_default_index_from_mpi": ("false", "true"),
        }

    def enter(self) -> None:
        # IREE makes the GPU current only in the thread that opened the device.
        if library := _library():
            library.cuCtxSetCurrent(_context(self.index or 0))

    def notes(self) -> Iterator[str]:
        if not self.auto_target():
            yield f"{self.present_target()} is older than sm_80, so tank does not use it."
        elif version() < (12, 0):
            yield "tank's kernels need a driver for CUDA 12.0 or later."
