"""Compiles kernels on all cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sharktank_like.progress import progress
from tank_runtime.machine.hardware import cpu_count

_Kernel = TypeVar("_Kernel")
_Result = TypeVar("_Result")


def compile_each(compile_one: Callable[[_Kernel], _Result], kernels: Sequence[_Kernel]) -> list[_Result]:
    results = []
    with (
        ThreadPoolExecutor(cpu_count()) as pool,
        progress("Compiling kernels", len(kernels), "kernel") as bar,
    ):
        for result in pool.map(compile_one, kernels):
            results.append(result)
            bar.update()
    return results
