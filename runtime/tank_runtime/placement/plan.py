"""A model's placement: the layers of each device, and the memory that this leaves for the cache."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..bundle import sizing
from ..bundle.manifest import LanguageModel
from ..bundle.paging import divide_pages
from ..bundle.sections import Sections
from ..bundle.sizing import format_bytes
from .holding import holding

#: A plan's context is that of one sequence, so it is not limited by the size of a batch.
_MAX_BATCH = 256


class Memory(NamedTuple):
    """A device as the planner sees it. Stages whose devices have the same name share that memory."""

    name: str
    is_gpu: bool
    free: int
    #: The free memory of the machine that has the device, and a name for that machine.
    host_free: int
    host: str = ""
    #: The memory that is free, and beyond what `gpu_memory` allows.
    withheld: int = 0


@dataclass(frozen=True)
class StagePlan:
    device: Memory
    layers: range
    host_experts: int
    #: The bytes of its weights on the device and in pinned host memory, and of its share of a page.
    weight_bytes: int
    host_bytes: int
    page_bytes: int
    #: Whether a long prompt copies the experts to the GPU.
    streams_experts: bool


@dataclass(frozen=True)
class Placement:
    #: It has the pools that the engine counts in.
    model: LanguageModel
    stages: tuple[StagePlan, ...]
    #: The last device also needs room for this many bytes, such as a draft's weights.
    spare: int = 0

    @property
    def is_whole(self) -> bool:
        return len(self.stages) == 1 and not self.stages[0].host_experts

    @property
    def step_tokens(self) -> int:
        return sizing.step_size(
            all(each.device.is_gpu for each in self.stages), any(each.streams_experts for each in self.stages)
        )

    def needs(self, device: Memory) -> int:
        """The bytes of weights in that device's memory."""
        own = sum(each.weight_bytes for each in self.stages if each.device.name == device.name)
        pinned = 0 if device.is_gpu else self.pinned(device.host)
        return own + pinned + self.spare * (device.name == self.stages[-1].device.name)

    def pinned(self, host: str) -> int:
        return sum(each.host_bytes for each in self.stages if each.device.host == host)

    def page_bytes(self, device: Memory) -> int:
        return sum(each.page_bytes for each in self.stages if each.device.name == device.name)

    def shortages(self, with_activations: bool = True, pages: int = 0) -> list[str]:
        """Says in words what does not fit."""
        found = []
        for device in dict.fromkeys(each.device for each in self.stages):
            need, name = self.needs(device), device.name if len(self.stages) > 1 else "the device"
            need += pages * self.page_bytes(device)
            if need <= device.free and with_activations and device.is_gpu:
                need += sizing.activation_bytes(self.model, self.step_tokens)
            if need > device.free:
                found.append(f"needs {format_bytes(need)}, and {name} has {format_bytes(device.free)} free")
            if (pinned := self.pinned(device.host)) > sizing.PINNED_SHARE * device.host_free:
                spare = format_bytes(int(sizing.PINNED_SHARE * device.host_free))
                found.append(
                    f"needs {format_bytes(pinned)} for experts in host memory, which can spare {spare}"
                )
        return list(dict.fromkeys(found))

    @functools.cached_property
    def pages(self) -> int:
        """The size that the cache gets by default."""
        rooms = (
            sizing.Room(device.is_gpu, max(0, device.free - self.needs(device)), self.page_bytes(device))
            for device in (each.device for each in self.stages)
        )
        return sizing.pages_in(self.model, list(rooms), _MAX_BATCH, self.step_tokens)

    @property
    def context(self) -> int:
        """The longest sequence that those pages hold."""
        return sizing.longest_sequence(self.model, self.pages, self.step_tokens)

    def holds(self, pages: int, chosen: bool) -> bool:
        """Whether the default cache has so many pages, or whether there is room if they are `chosen`."""
        return not self.shortages(pages=pages) if chosen else not self.shortages() and self.pages >= pages

    def in_words(self) -> str:
        def stage(each: StagePlan) -> str:
            experts = f" (the experts of {each.host_experts} in host memory)" if each.host_experts else ""
            return f"layers {each.layers[0]} to {each.layers[-1]} on {each.device.name}{experts}"

        return ", ".join(map(stage, self.stages))


def placed(
    model: LanguageModel,
    sections: Sections,
    devices: Sequence[Memory],
    ranges: Sequence[range],
    host_layers: Sequence[int] = (),
    spare: int = 0,
) -> Placement:
    """Each GPU keeps in host memory as many layers' experts as it has of `host_layers`."""
    model, shares = divide_pages(model, ranges)
    stages = []
    for device, layers, share in zip(devices, ranges, shares, strict=True):
        count = sum(layer in layers for layer in host_layers) if device.is_gpu else 0
        held = holding(sections, layers, count)
        sizes = held.device_bytes, held.host_bytes, share.page_bytes
        stages.append(StagePlan(device, layers, count, *sizes, held.slots > 0))
    return Placement(model, tuple(stages), spare)
