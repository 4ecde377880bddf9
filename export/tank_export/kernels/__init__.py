"""Tuned bodies for the ops: Triton kernels for GPUs and C kernels for CPUs."""

from __future__ import annotations

from tank_runtime.errors import CompileError

from ..targets import Target
from .recorder import Backend


def backend_for(target: Target) -> Backend | None:
    """The target's kernels, or None if it has only the portable bodies."""
    if level := target.cpu_level:
        from .cpu.backend import CpuBackend

        return CpuBackend(level) if level.lanes else None
    try:
        from .gpu.backend import GpuBackend
    except ImportError as error:
        if (error.name or "triton").partition(".")[0] != "triton":
            raise
        raise CompileError(
            f"Kernels for {target.name} are compiled by Triton, which is not installed here and exists only "
            "for Linux. Run `pip install triton`, use --target cpu, or `tank export` and compile elsewhere."
        ) from None
    return GpuBackend(target)
