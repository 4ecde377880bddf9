"""The levels of CPU that tank compiles for. Each is a target, and its bundles run on any CPU that has it."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ..errors import OptionError
from . import hardware


@dataclass(frozen=True)
class CpuLevel:
    name: str
    architecture: str
    #: These are spelled as in Linux's /proc/cpuinfo.
    features: tuple[str, ...] = ()
    #: A vector of the kernels holds this many floats. 0 means that there are no tuned kernels.
    lanes: int = 0
    llvm_cpu: str = "generic"
    #: These features go beyond `llvm_cpu`, and are spelled as LLVM spells them.
    extensions: tuple[str, ...] = ()

    @property
    def runs_here(self) -> bool:
        return hardware.cpu_lacks(self.architecture, self.features) is None


_V3 = ("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_DOT, _MATRIX = ("asimd", "asimddp", "atomics"), ("i8mm", "bf16")
#: Of the levels that a CPU has, the first is the fastest.
LEVELS = {
    level.name: level
    for level in (
        CpuLevel("avx512-vnni", "x86_64", (*_V4, "avx512_vnni"), 16, "x86-64-v4", ("avx512vnni",)),
        CpuLevel("avx512", "x86_64", _V4, 16, "x86-64-v4"),
        CpuLevel("avx2-vnni", "x86_64", (*_V3, "avx_vnni"), 8, "x86-64-v3", ("avxvnni",)),
        CpuLevel("avx2", "x86_64", _V3, 8, "x86-64-v3"),
        CpuLevel("arm64-i8mm", "aarch64", (*_DOT, *_MATRIX), 8, extensions=("dotprod", "lse", *_MATRIX)),
        CpuLevel("arm64", "aarch64", _DOT, 8, extensions=("dotprod", "lse")),
        CpuLevel("portable", hardware.cpu_architecture()),
    )
}


def default_level() -> CpuLevel:
    """What the target `cpu` stands for: the best level of this machine, or the one that `TANK_CPU` names."""
    if name := os.environ.get("TANK_CPU"):
        if name not in LEVELS:
            raise OptionError(f"TANK_CPU is {name!r}. Use one of {', '.join(LEVELS)}.")
        return LEVELS[name]
    return best_level()


def best_level() -> CpuLevel:
    return next((level for level in LEVELS.values() if level.runs_here), LEVELS["portable"])
