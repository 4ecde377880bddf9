"""What this machine has: its GPU, its CPU's features and its memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
from pathlib import Path

from . import hip

#: Bundles for these hold machine code, which loads at once and runs on nothing else. Those for other NVIDIA
#: targets hold PTX, which the driver translates on first use, for that GPU or any later one.
MACHINE_CODE_TARGETS = ("sm_90", "sm_120")
_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76  # CUdevice_attribute


@functools.cache
def _cuda() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def cuda_gpu() -> str | None:
    """The first NVIDIA GPU as a target name, such as "sm_90"."""
    driver, major, minor = _cuda(), ctypes.c_int(), ctypes.c_int()
    if driver is None or driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_MAJOR, 0):
        return None
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_MINOR, 0)
    return f"sm_{major.value}{minor.value}"


def cuda_version() -> tuple[int, int]:
    """The version of CUDA that NVIDIA's driver offers."""
    driver, version = _cuda(), ctypes.c_int()
    assert driver is not None
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def cuda_description() -> str:
    """The name of the first NVIDIA GPU, and its driver's version."""
    driver, name = _cuda(), ctypes.create_string_buffer(256)
    assert driver is not None
    driver.cuDeviceGetName(name, len(name), 0)
    return "{}, driver for CUDA {}.{}".format(name.value.decode(), *cuda_version())


def hip_gpu() -> str | None:
    """The AMD GPU that a bundle would run on, as a target name such as "gfx942"."""
    return gpu.target if (gpu := hip.gpu()) else None


def find_gpu() -> str | None:
    """The GPU that `--target auto` builds for."""
    nvidia = cuda_gpu()
    if nvidia and int(nvidia[3:]) >= 80:
        return nvidia
    return amd.target if (amd := hip.gpu()) and not amd.minor else None


@functools.cache
def _cuda_context() -> ctypes.c_void_p | None:
    """The primary context, which IREE uses too. It is kept, since making it takes most of a second."""
    driver, context = _cuda(), ctypes.c_void_p()
    return None if driver is None or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) else context


def enter_cuda() -> None:
    """Makes the GPU current in this thread. IREE does so only in the thread that opened the device."""
    if driver := _cuda():
        driver.cuCtxSetCurrent(_cuda_context())


def free_bytes(driver: str) -> int | None:
    """The memory that an IREE driver's device can still give, where the system says."""
    return {"cuda": cuda_free_bytes, "hip": hip.free_bytes}.get(driver, host_free_bytes)()


def cuda_free_bytes() -> int | None:
    """The free memory of the first NVIDIA GPU."""
    driver, free, total = _cuda(), ctypes.c_size_t(), ctypes.c_size_t()
    enter_cuda()
    if driver is None or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
        return None
    return free.value


def host_free_bytes() -> int | None:
    """The memory that this process could still get without swapping, where the system says."""
    try:
        fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    except OSError:
        return None
    free = int(fields["MemAvailable"].split()[0]) * 1024
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()))
    return free


def cpu_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@functools.cache
def cpu_features() -> frozenset[str]:
    """The flags of /proc/cpuinfo. Empty where there is no such file."""
    try:
        with open("/proc/cpuinfo") as lines:
            flags = next((line for line in lines if line.startswith(("flags", "Features"))), ":")
    except OSError:
        return frozenset()
    return frozenset(flags.split(":")[1].split())


def cpu_count() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
