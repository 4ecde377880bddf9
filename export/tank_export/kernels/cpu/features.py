"""The level of x86-64 that this CPU reaches. A bundle runs on any CPU of that level or above."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tank_runtime.errors import OptionError
from tank_runtime.machine import hardware


@dataclass(frozen=True)
class CpuLevel:
    llvm_name: str
    #: These are spelled as in /proc/cpuinfo.
    features: tuple[str, ...] = ()
    #: A vector register holds this many floats. 0 means that there are no tuned kernels.
    lanes: int = 0
    #: These features go beyond `llvm_name`, and are spelled as Clang spells them.
    extension: str = ""


_V3 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
LEVELS = {
    "avx512-vnni": CpuLevel("x86-64-v4", (*_V4, "avx512_vnni"), 16, "avx512vnni"),
    "avx512": CpuLevel("x86-64-v4", _V4, 16),
    "avx2-vnni": CpuLevel("x86-64-v3", (*_V3, "avx_vnni"), 8, "avxvnni"),
    "avx2": CpuLevel("x86-64-v3", _V3, 8),
    "portable": CpuLevel("generic"),
}


def host_cpu() -> CpuLevel:
    """The best level that this machine runs, or the one that `TANK_CPU` names."""
    if name := os.environ.get("TANK_CPU"):
        if name not in LEVELS:
            raise OptionError(f"TANK_CPU is {name!r}. Use one of {', '.join(LEVELS)}.")
        if LEVELS[name].lanes and (machine := hardware.cpu_architecture()) != "x86_64":
            raise OptionError(f"TANK_CPU is {name}, a level of x86-64, and this CPU is {machine}. Unset it.")
        return LEVELS[name]
    return next(level for level in LEVELS.values() if hardware.cpu_features() >= set(level.features))
