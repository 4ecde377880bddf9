"""Tuned bodies for the ops: Triton kernels for GPUs and C kernels for CPUs."""

from __future__ import annotations

from ..targets import Target
from .recorder import Backend


def backend_for(target: Target) -> Backend | None:
    """The target's kernels, or None if it has only the portable bodies."""
    if target.driver == "local-task":
        from .cpu.backend import host_backend

        return host_backend()
    if target.shared_memory:
        from .gpu.backend import GpuBackend

        return GpuBackend(target)
    return None
