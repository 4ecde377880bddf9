"""The host: its CPU's features, its cores and its memory."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import time
from collections.abc import Collection
from pathlib import Path


def host_free_bytes() -> int:
    """The memory that this process could still get without swapping."""
    import psutil

    free: int = psutil.virtual_memory().available
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()))
    return free


def cpu_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@functools.cache
def cpu_features() -> frozenset[str]:
    """They are spelled as in Linux's /proc/cpuinfo, on every system."""
    from archspec.cpu import detect

    # On Apple's chips it finds only the model, whose features it knows.
    return frozenset(detect.detected_info().features or detect.host().features)


def cpu_lacks(architecture: str, features: Collection[str]) -> str | None:
    """Describes the CPU that such code needs, unless this one can run it."""
    if architecture not in ("", cpu_architecture()):
        return f"{architecture} CPUs, and this one is {cpu_architecture()}"
    if missing := [feature for feature in sorted(features) if feature not in cpu_features()]:
        return f"a CPU with {', '.join(missing)}, which this one lacks"
    return None


def cpu_count() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pause(seconds: float) -> None:
    """Lets other threads run. A sleep of no time takes 50 microseconds on Linux, and a yield does not."""
    if seconds or not hasattr(os, "sched_yield"):
        time.sleep(seconds)
    else:
        os.sched_yield()
