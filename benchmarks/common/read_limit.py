"""The limit of decoding on a CPU: a step that reads as many bytes as a model has, and computes nothing."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.common.cpu_runners import Step, seconds

_BLOCK_BYTES = 1 << 20
#: Chips differ in how many streams a thread should read side by side, and how far ahead it should prefetch.
_PATTERNS = list(itertools.product((1, 4, 8), (0, 2048, 6144)))


def _compiled() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-march=native", "-shared", "-nostdlib", f"-DBLOCK_BYTES={_BLOCK_BYTES}"]
        source, library = Path(__file__).with_name("reading.c"), f"{folder}/reading.so"
        subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


class ReadLimit:
    """A runner for `rates`, which reads in the fastest of several patterns. NumPy asks for huge pages."""

    def __init__(self, size: int, threads: int) -> None:
        self._read, self._threads, self._pool = _compiled().read_blocks, threads, ThreadPoolExecutor(threads)
        self._read.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p, ctypes.c_int, ctypes.c_long]
        self._read.restype = ctypes.c_ulong
        self._blocks = round(size / _BLOCK_BYTES)
        self._words, self.size = (
            np.ones((self._blocks + 1) * _BLOCK_BYTES // 8, np.uint64),
            self._blocks * _BLOCK_BYTES,
        )
        times = dict.fromkeys(_PATTERNS, 0.0)
        for self.pattern in _PATTERNS * 3:
            times[self.pattern] += seconds(self.step)
        self.pattern = min(times, key=times.__getitem__)

    def step(self) -> None:
        taken, start = ctypes.c_long(), -(-self._words.ctypes.data // 4096) * 4096
        arguments = (start, self._blocks, ctypes.addressof(taken), *self.pattern)
        others = [self._pool.submit(self._read, *arguments) for _ in range(self._threads - 1)]
        if self._read(*arguments) + sum(each.result() for each in others) != self.size // 8:
            sys.exit("The reading kernel left out some words.")

    def speed(self, steps_a_second: list[float]) -> str:
        (streams, ahead), speed = self.pattern, np.median(steps_a_second) * self.size / 1e9
        return f"the {speed:.1f} GB/s that are read in {streams} streams a thread, {ahead} bytes ahead"

    @contextlib.contextmanager
    def started(self, prompts: list[list[int]]) -> Iterator[Step]:
        yield self.step
