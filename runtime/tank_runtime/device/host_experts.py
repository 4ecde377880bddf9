"""A stage's weights on a GPU, of which some layers' experts may lie in pinned host memory.

Kernels read the few experts of a short step over the bus, where they are. A long step needs them all, and
more than once. It copies each layer's to the GPU, on a queue of its own, while the layers before it run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import iree.runtime as rt

from ..bundle.sections import Sections
from ..placement.holding import Holding
from .hal import Device, Piece
from .program import Program
from .weights import Weights

#: For each segment's index: a buffer, and the offset and the size of the segment in it.
Places = dict[int, tuple[Any, int, int]]
#: A step streams once its rows make this many choices for each expert. Until then it reads each about once.
_STREAMING_CHOICES = 6


def place_weights(program: Program, weights: Weights, held: Holding) -> Places:
    """Fills the memory of all that `held` lists. Returns where the experts in host memory are."""
    device, segments = program.device, held.on_device
    *starts, size = itertools.accumulate((segment.size for segment in segments.values()), initial=0)
    buffer, pieces = device.allocate(size), list[Piece]()
    for (index, segment), start in zip(segments.items(), starts, strict=True):
        program.call("tank.place", index, buffer, start, segment.size)
        pieces += weights.pieces(segment.offsets, start)
    device.fill(buffer, pieces)
    pinned = held.experts | held.tables
    buffers = device.pin(
        [(segment.size, list(weights.pieces(segment.offsets))) for segment in pinned.values()]
    )
    places = {index: (own, 0, pinned[index].size) for index, own in zip(pinned, buffers, strict=True)}
    for index, place in places.items():
        program.call("tank.place", index, *place)
    return {index: places[index] for index in held.experts}


class HostExperts:
    def __init__(
        self, device: Device, sections: Sections, held: Holding, pinned: Places, chosen_share: float
    ) -> None:
        self._device, self._pinned, self._order = device, pinned, list(held.experts)
        self._slots = [device.allocate(held.slot_bytes) for _ in range(held.slots)]
        #: Each part of a step that streams ends with a layer whose experts it copies.
        self._ends = [segment.layers[0] + 1 for segment in held.experts.values()]
        can_stream = self._slots and set(self._ends[:-1]) <= set(sections.cuts)
        self.least_streamed_rows = _STREAMING_CHOICES / chosen_share if can_stream else float("inf")
        #: The turns whose experts stay in the slots between long steps, and whether they are there now.
        self._resident, self._in_slots = range(len(self._order) - held.slots, len(self._order)), False
        if self._slots:
            self._copier = Device(device.driver, None, False, lane=("copies", device.lane))
            self._copies = [self._record_copy(turn) for turn in range(len(self._order))]
        self._at_rest = pinned | {self._order[turn]: self._slot(turn) for turn in self._resident}

    def parts(self, layers: range, rows: int) -> Iterator[tuple[range, Places, bool]]:
        """Yields the layers to submit next, where their experts are, and whether the step streams."""
        if rows >= self.least_streamed_rows:
            yield from self._stream(layers)
            return
        if self._slots and not self._in_slots:
            self._device.wait()
            for turn in self._resident:
                self._copier.wait(self._copier.submit(self._copies[turn]))
            self._in_slots = True
        yield layers, self._at_rest, False

    def _stream(self, layers: range) -> Iterator[tuple[range, Places, bool]]:
        """A copy takes far longer than the host needs to wake, so the host can order the two queues."""
        self._in_slots, turns, copied, computed = False, len(self._order), list[int](), list[int]()
        bounds = [layers.start, *self._ends[:-1], layers.stop]
        self._device.wait()
        for turn in range(turns):
            while (ahead := len(copied)) < min(turn + len(self._slots), turns):
                if ahead >= len(self._slots):
                    self._device.wait(computed[ahead - len(self._slots)])
                copied.append(self._copier.submit(self._copies[ahead]))
            self._copier.wait(copied[turn])
            yield range(bounds[turn], bounds[turn + 1]), {self._order[turn]: self._slot(turn)}, True
            computed.append(self._device.submitted)
        self._in_slots = True

    def _slot(self, turn: int) -> tuple[Any, int, int]:
        return self._slots[turn % len(self._slots)], 0, self._pinned[self._order[turn]][2]

    def _record_copy(self, turn: int) -> Any:
        source, _, size = self._pinned[self._order[turn]]
        commands = rt.HalCommandBuffer(self._copier.hal)
        commands.copy(source, self._slot(turn)[0], length=size, end=True)
        return commands
