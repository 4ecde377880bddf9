"""The devices that a program can be compiled for."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from tank_runtime.errors import OptionError
from tank_runtime.machine.cpu_levels import LEVELS, CpuLevel, default_level
from tank_runtime.machine.driver import Driver
from tank_runtime.machine.drivers import DRIVERS, find_gpu


@dataclass(frozen=True)
class Target:
    name: str
    #: The IREE driver that runs it: "local-task", "cuda" or "hip".
    driver: str
    #: The fp8 dtypes that it can read. The first is its default.
    fp8: tuple[str, ...]
    #: Whether its matrix units multiply fp8. If not, kernels widen the codes.
    fp8_units: bool = False
    #: The bytes of shared memory that one workgroup may use.
    shared_memory: int = 0
    wave_size: int = 32
    #: For NVIDIA, the oldest CUDA that has the instructions which our kernels use there.
    cuda_version: tuple[int, int] = (12, 0)
    #: Its multiprocessors, if the tiles that follow from their number were measured on it.
    processors: int = 0
    #: Whether it has Hopper's `wgmma`, and so gets the kernels of `kernels/gpu/hopper`.
    warpgroups: bool = False
    #: The rest of a list of targets. A build's defaults follow the first.
    others: tuple[Target, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *(each.name for each in self.others)

    @property
    def runs_on(self) -> Driver:
        return DRIVERS[self.driver]

    @property
    def cpu_level(self) -> CpuLevel | None:
        """A GPU has none."""
        return default_level() if self.name == "cpu" else LEVELS.get(self.name)

    def require(self, dtype: str, what: str) -> None:
        """Refuses an fp8 dtype that this target cannot read."""
        if dtype.startswith("fp8") and dtype not in self.fp8:
            have, need = dtype.removeprefix("fp8_"), self.fp8[0].removeprefix("fp8_")
            raise OptionError(
                f"{what} is fp8 in the {have} format, which {self.name} cannot use. "
                f"Export it again with --target {self.name} --fp8-format {need}."
            )


_FN, _FNUZ = ("fp8_fn",), ("fp8_fnuz",)
TARGETS = {
    target.name: target
    for target in (
        *(Target(name, "local-task", _FN + _FNUZ) for name in ("cpu", *LEVELS)),
        Target("sm_80", "cuda", _FN, False, 163 * 1024),
        Target("sm_86", "cuda", _FN, False, 99 * 1024),
        Target("sm_89", "cuda", _FN, True, 99 * 1024, cuda_version=(12, 4)),
        Target("sm_90", "cuda", _FN, True, 227 * 1024, processors=132, warpgroups=True),
        Target("sm_120", "cuda", _FN, True, 99 * 1024, cuda_version=(12, 8)),
        Target("gfx90a", "hip", _FN, False, 64 * 1024, 64),
        Target("gfx942", "hip", _FNUZ, True, 64 * 1024, 64),
        Target("gfx950", "hip", _FN, True, 160 * 1024, 64),
        Target("gfx1100", "hip", _FN, False, 64 * 1024),
        Target("gfx1201", "hip", _FN, True, 64 * 1024),
    )
}


def find_target(name: str) -> Target:
    """The target called `name`. "auto" is this machine's GPU, or else its CPU. Commas make a list."""
    if "," in name:
        listed = dict.fromkeys(find_target(each.strip()) for each in name.split(","))
        # A CPU can run whatever types suit a GPU.
        first, *others = sorted(listed, key=lambda target: not target.runs_on.is_gpu)
        return replace(first, others=tuple(others))
    if name == "auto":
        name = find_gpu() or "cpu"
    if name in TARGETS:
        return TARGETS[name]
    if (match := re.fullmatch(r"sm_(\d{2,3})", name)) and int(match[1]) >= 80:
        # The sm_80 kernels are PTX, which the driver translates for any later GPU.
        return Target(name, "cuda", _FN, False, 99 * 1024)
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", name):
        # Waves have had 32 lanes since RDNA, whose names have four digits.
        return Target(name, "hip", _FN, name == "gfx1200", 64 * 1024, 32 if len(name) == 7 else 64)
    raise OptionError(f"Unknown --target {name!r}. Use auto, {', '.join(TARGETS)}, or another sm_N or gfxN.")
