"""Finds the placement that the options ask for, or else the plainest one that fits."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..bundle.manifest import LanguageModel
from ..bundle.sections import Sections
from ..errors import OptionError
from . import splitting
from .holding import expert_layers
from .options import DeviceOptions
from .plan import Memory, Placement, placed

#: A model fits if the cache has room for the first. One that has to spill from its GPUs aims at the second.
_LEAST_TOKENS, _AMPLE_TOKENS = 4096, 16384


@dataclass(frozen=True)
class Planner:
    model: LanguageModel
    sections: Sections
    #: Those that `options` names, or else all that tank may take, in the order in which it takes them.
    devices: Sequence[Memory]
    options: DeviceOptions
    kv_pages: int | None = None
    #: As in `Placement`.
    spare: int = 0

    def plan(self) -> Placement:
        """The result has `shortages` if nothing fits."""
        self._check_options()
        tried = []
        for placement in self._candidates():
            if self._holds(placement, _LEAST_TOKENS):
                return placement
            tried.append(placement)
        # A short context is better than none.
        loadable = [each for each in tried if not each.shortages(with_activations=not each.is_whole)]
        return max(loadable, key=lambda each: each.pages) if loadable else tried[-1]

    def fits(self) -> bool:
        try:
            return self._holds(self.plan(), _LEAST_TOKENS)
        except OptionError:
            return False

    def fits_whole(self) -> bool:
        whole = placed(
            self.model, self.sections, self.devices[:1], [range(self.sections.layers)], (), self.spare
        )
        return self._holds(whole, _LEAST_TOKENS)

    def _candidates(self) -> Iterator[Placement]:
        options, most = self.options, min(len(self.devices), len(self.sections.cuts) + 1)
        if options.layer_split and len(options.layer_split) > len(self.devices):
            raise OptionError(
                f"--layer-split has {len(options.layer_split)} numbers. Name as many with --devices."
            )
        counts = [len(options.devices or options.layer_split)]
        for count in counts if counts[0] else range(1, most + 1):
            planner = replace(self, devices=self.devices[:count])
            yield planner._with_host_experts(options.host_experts or 0)
        layers = len(expert_layers(self.sections))
        if options.host_experts is None and layers and all(device.is_gpu for device in planner.devices):
            yield planner._with_fewest_host_experts(layers)

    def _with_fewest_host_experts(self, layers: int) -> Placement:
        """More of them only help the GPUs, so the host's memory is left out of the search."""
        unlimited = replace(self, devices=[device._replace(host_free=2**62) for device in self.devices])
        for tokens in (_AMPLE_TOKENS, _LEAST_TOKENS):

            def fits(count: int, tokens: int = tokens) -> bool:
                return self._holds(unlimited._with_host_experts(count), tokens)

            placement = self._with_host_experts(bisect.bisect_left(range(layers), True, 1, key=fits))
            if self._holds(placement, tokens):
                break
        return placement

    def _with_host_experts(self, count: int) -> Placement:
        layers = expert_layers(self.sections)
        # They are spread evenly, so that each GPU reads its share over its own link.
        host_layers = [layers[i * len(layers) // count] for i in range(count)]
        if not self.devices[-1].is_gpu:
            host_layers = layers[:count]
        if self.options.layer_split:
            ranges = splitting.as_given(self.sections, self.options.layer_split)
        else:
            pages = self._pages(_AMPLE_TOKENS)
            ranges = splitting.by_memory(
                self.model, self.sections, self.devices, host_layers, pages, self.spare
            )
        return placed(self.model, self.sections, self.devices, ranges, host_layers, self.spare)

    def _holds(self, placement: Placement, tokens: int) -> bool:
        return placement.holds(self._pages(tokens), chosen=self.kv_pages is not None)

    def _pages(self, tokens: int) -> int:
        return self.kv_pages or 1 + self.model.pages_for(min(tokens, self.model.max_seq_len))

    def _check_options(self) -> None:
        if not (count := self.options.host_experts):
            return
        if count > (layers := len(expert_layers(self.sections))):
            raise OptionError(f"--host-experts is {count}, and this model has {layers} layers with experts.")
        if not any(device.is_gpu for device in self.devices):
            raise OptionError("--host-experts needs a GPU. On a CPU all weights are in host memory already.")
