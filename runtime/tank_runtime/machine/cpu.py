"""The CPU as a device."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence

from . import hardware
from .cpu_levels import LEVELS, best_level
from .driver import Driver

#: How long an idle worker waits for the next step before it sleeps.
_SPIN_MICROSECONDS = 50


class Cpu(Driver):
    name, is_gpu, library = "local-task", False, "iree-base-runtime"
    compiler_flags = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")
    target_prefix, typical_target = ("cpu", *LEVELS), "cpu"

    @property
    def label(self) -> str:
        return "cpu"

    def present(self) -> list[Driver]:
        return [self]

    def present_target(self) -> str:
        return "cpu"

    def target_among(self, targets: Sequence[str]) -> str | None:
        runnable = ("cpu", *(name for name, level in LEVELS.items() if name in targets and level.runs_here))
        return next((name for name in runnable if name in targets), None)

    def can_run(self, target: str, present: str) -> bool:
        """A bundle lists the features that it needs, which are checked apart from its target's name."""
        return True

    def description(self) -> str:
        return f"{hardware.cpu_architecture()}, {hardware.cpu_count()} cores, level {best_level().name}"

    def free_bytes(self) -> int | None:
        return hardware.host_free_bytes()

    def iree_flags(self, threads: int | None, scheduled: bool) -> dict[str, tuple[object, object]]:
        return {
            "task_topology_group_count": (threads or 0, 0),
            "task_worker_spin_us": (_SPIN_MICROSECONDS, 0),
        }

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Keeps this thread from taking the core of the worker that wakes it.

        IREE's wait spins until that worker has returned from waking it. Where no core is spare, Linux
        would let it spin for a whole time slice, some 3 ms, in about one step of three.
        """
        yields = sys.platform == "linux" and _changed_policy(os.SCHED_OTHER, os.SCHED_BATCH)
        try:
            yield
        finally:
            if yields:
                _changed_policy(os.SCHED_BATCH, os.SCHED_OTHER)

    def notes(self) -> Iterator[str]:
        if not best_level().lanes:
            yield (
                "This CPU has neither AVX2 nor Arm's dot products, so it gets IREE's own code, which is far "
                "slower than tank's kernels."
            )


def _changed_policy(old: int, new: int) -> bool:
    """A thread keeps any other policy that its user gave it, and a sandbox may refuse the call."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == old:
            os.sched_setscheduler(0, new, os.sched_param(0))
            return True
    return False
