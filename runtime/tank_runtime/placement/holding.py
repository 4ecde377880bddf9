"""Where one stage keeps each segment of its weights."""

from __future__ import annotations

from dataclasses import dataclass

from ..bundle.sections import Sections, Segment

#: While one layer's experts are used, the next layer's arrive.
_SLOTS = 2


@dataclass(frozen=True)
class Holding:
    """Segments by their index.

    A long prompt copies each of `experts` in turn into one of the `slots` on the GPU. That leaves the last
    ones there, so the slots cost no memory: their layers are in both places, and are read on the GPU.
    """

    on_device: dict[int, Segment]
    #: These are in pinned host memory. The experts are in the order of their layers.
    experts: dict[int, Segment]
    tables: dict[int, Segment]
    slots: int

    @property
    def slot_bytes(self) -> int:
        return max((segment.size for segment in self.experts.values()), default=0)

    @property
    def device_bytes(self) -> int:
        return sum(segment.size for segment in self.on_device.values()) + self.slots * self.slot_bytes

    @property
    def host_bytes(self) -> int:
        return sum(segment.size for segment in (self.experts | self.tables).values())


def expert_layers(sections: Sections) -> list[int]:
    return sorted(segment.layers[0] for segment in sections.segments if _is_experts(segment))


def holding(sections: Sections, layers: range, host_experts: int) -> Holding:
    own = sections.segments_of(layers)
    if not host_experts:
        return Holding(own, {}, {}, 0)
    stacks = sorted((i for i in own if _is_experts(own[i])), key=lambda i: own[i].layers)
    slots = min(_SLOTS, len(stacks) - host_experts)
    # They are spread out, so that the work of the other layers also runs under a copy.
    count = host_experts + slots
    experts = {i: own.pop(i) for i in (stacks[(n + 1) * len(stacks) // count - 1] for n in range(count))}
    # A token reads one row of an embedding, so its room on the GPU is better spent on experts.
    tables = {i: own.pop(i) for i in list(own) if own[i].kind == "table"}
    return Holding(own, experts, tables, slots)


def _is_experts(segment: Segment) -> bool:
    return segment.kind == "experts" and len(segment.layers) == 1
