"""Decides where intermediate results live in a workspace, and how much scratch memory a plan needs."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sharktank_like.tensors import DTYPES

from ..kernels.index import Size, larger, product, round_up
from ..kernels.recorder import Backend, Buffer, Kernel, Recorder
from .graph import Call, EntryPoint, Value

ALIGNMENT = 256


def byte_size(dtype: str, shape: tuple[Size, ...]) -> Size:
    return product((DTYPES[dtype].itemsize, *shape))


@dataclass(frozen=True)
class Place:
    """A byte offset into the `!hal.buffer` that an SSA value or a global names, or "#N" for segment N."""

    buffer: str
    offset: Size = 0


def place_intermediates(entry: EntryPoint, placed: set[Value]) -> tuple[dict[Value, Place], Size]:
    """Puts the values that are not `placed` in `%workspace`, in the room of dead ones where it can."""
    last_use = {value: i for i, call in enumerate(entry.calls) for value in _values(call)}
    free: dict[Size, list[Place]] = collections.defaultdict(list)
    places: dict[Value, Place] = {}
    end: Size = 0
    for i, call in enumerate(entry.calls):
        own = {value: byte_size(value.dtype, value.shape) for value in _values(call) if value not in placed}
        for value, size in own.items():
            if value not in places:
                if not free[size]:
                    free[size].append(Place("%workspace", end))
                    end += round_up(size, ALIGNMENT)
                places[value] = free[size].pop()
        for value, size in own.items():
            if last_use[value] == i:
                free[size].append(places[value])
    return places, end


def _values(call: Call) -> list[Value]:
    return [value for value in call.operands.values() if isinstance(value, Value)]


class ScratchCounter(Recorder):
    """Runs a plan to learn its kernels and how much scratch memory it may need."""

    def __init__(self, backend: Backend, start: Size = 0) -> None:
        super().__init__(backend)
        self.kernels: dict[Kernel, None] = {}
        self.end = self.peak = start

    def dispatch(
        self, kernel: Kernel, grid: Sequence[Size], buffers: Sequence[Buffer], scalars: Sequence[Size]
    ) -> None:
        self.kernels[kernel] = None

    def copy(self, source: Buffer, target: Buffer) -> None:
        pass

    def fill(self, target: Buffer, pattern: Size, bits: int) -> None:
        pass

    def scratch(self, dtype: str, *shape: Size) -> Buffer:
        place = Place("%workspace", self.end)
        self.end += round_up(byte_size(dtype, shape), ALIGNMENT)
        self.peak = larger(self.peak, self.end)
        return Buffer(place, dtype, shape)

    def when(self, positive: Size, body: Callable[[], None]) -> None:
        if not isinstance(positive, int) or positive > 0:
            end = self.end
            body()
            self.end = end
