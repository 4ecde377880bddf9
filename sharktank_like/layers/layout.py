"""Places each layer's state in the tensors of the cache."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from .base import PagedKv, Recurrent, State


class Place(NamedTuple):
    tensor: int
    #: One part of a page has room for this many layers like this one.
    layers: int
    #: This is the layer's index in a whole page, counted in layers of its own size.
    layer: int


class Layout:
    """Tensor 0 has the keys and values of all pools, and each kind of recurrent state has another.

    A page of tensor 0 is made of equal parts, none of which has layers of two pools. Any part can hold any
    pool's, so what a window leaves behind is free for the rest.
    """

    def __init__(self, needs: Iterable[tuple[int, State]]) -> None:
        pools: dict[State, list[int]] = {}
        for block, need in needs:
            pools.setdefault(need, []).append(block)
        self.paged = {need: blocks for need, blocks in pools.items() if isinstance(need, PagedKv)}
        self.recurrent = {need: blocks for need, blocks in pools.items() if isinstance(need, Recurrent)}
        unit = math.lcm(*(need.elements for need in self.paged))
        units = {need: -(-len(blocks) * need.elements // unit) for need, blocks in self.paged.items()}
        #: One token takes this many elements of a part.
        self.part_elements = unit * math.gcd(*units.values())
        #: Each pool of keys and values takes this many parts of a page. A page has the pools in this order.
        self.pool_parts = {need: count * unit // self.part_elements for need, count in units.items()}
        self.parts = sum(self.pool_parts.values())
        assert self.parts == 1 or not self.recurrent, "A recurrent state goes by whole pages."
        self.places: dict[int, Place] = {}
        first = 0
        for need, blocks in self.paged.items():
            room = self.part_elements // need.elements
            self.places |= {block: Place(0, room, first * room + i) for i, block in enumerate(blocks)}
            first += self.pool_parts[need]
        for tensor, blocks in enumerate(self.recurrent.values(), 1):
            self.places |= {block: Place(tensor, len(blocks), i) for i, block in enumerate(blocks)}

    def page_elements(self, page_size: int) -> tuple[int, ...]:
        """Returns the number of elements in a page, for each tensor."""
        states = (len(blocks) * need.elements for need, blocks in self.recurrent.items())
        return self.parts * self.part_elements * page_size, *states
