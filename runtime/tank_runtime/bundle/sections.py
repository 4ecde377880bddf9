"""How a forward pass divides by layer, so that a device can run some layers and hold only what they need.

The compiler works this out from the program's ops, and leaves it in the VMFB's reflection. The embedding
counts as part of the first layer, and the LM head as part of the last.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

#: An op's `layer` operand may say, in its bits from this one up, how many layers a part of a page holds.
ROOM_SHIFT = 16


@dataclass(frozen=True)
class Segment:
    """Parameters that the same layers read. A GPU needs them side by side, in memory that it can reach."""

    layers: tuple[int, ...]
    #: A token reads all of a "dense" segment, its share of "experts", and one row of a "table".
    kind: Literal["dense", "experts", "table"]
    size: int
    #: The byte offset of each parameter.
    offsets: dict[str, int]


@dataclass(frozen=True)
class Carried:
    """A tensor with a row for each token, which the layer `made` leaves for those up to `last_read`."""

    #: The residual stream that enters layer N is "stream.N". Others, such as RoPE's table, are "carried.N".
    name: str
    row_bytes: int
    made: int
    last_read: int


@dataclass(frozen=True)
class StateUse:
    """One layer's state in a tensor of the cache. Layers up to `last_read` may share it."""

    tensor: int
    layer: int
    last_read: int


@dataclass(frozen=True)
class Sections:
    layers: int
    #: The layers with which a later stage can start.
    cuts: tuple[int, ...]
    segments: tuple[Segment, ...]
    carried: tuple[Carried, ...]
    states: tuple[StateUse, ...]

    def segments_of(self, layers: range) -> dict[int, Segment]:
        """The segments that these layers read, by their index."""
        return {i: each for i, each in enumerate(self.segments) if any(n in layers for n in each.layers)}
