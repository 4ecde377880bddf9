"""The CPU as a device."""

from __future__ import annotations

from collections.abc import Iterator

from . import hardware
from .driver import Driver

_VECTOR_FEATURES = ("avx2", "f16c", "fma", "avx512f", "avx512bw", "asimd")
#: How long an idle worker waits for the next step before it sleeps.
_SPIN_MICROSECONDS = 50


class Cpu(Driver):
    name, is_gpu, library = "local-task", False, "iree-base-runtime"
    compiler_flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu={target}",
    )

    target_prefix = typical_target = "cpu"

    @property
    def label(self) -> str:
        return "cpu"

    def present(self) -> list[Driver]:
        return [self]

    def present_target(self) -> str:
        return "cpu"

    def description(self) -> str:
        features = " ".join(feature for feature in _VECTOR_FEATURES if feature in hardware.cpu_features())
        return f"{hardware.cpu_architecture()}, {hardware.cpu_count()} cores, {features or 'no SIMD'}"

    def free_bytes(self) -> int | None:
        return hardware.host_free_bytes()

    def iree_flags(self, threads: int | None, scheduled: bool) -> dict[str, tuple[object, object]]:
        return {
            "task_topology_group_count": (threads or 0, 0),
            "task_worker_spin_us": (_SPIN_MICROSECONDS, 0),
        }

    def notes(self) -> Iterator[str]:
        if "avx2" not in hardware.cpu_features():
            yield "This CPU has no AVX2, so it gets IREE's own code, which is far slower than tank's kernels."
