"""Families whose windowed layers have a RoPE of their own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..layers.rope import RopeConfig
from . import llama


@dataclass(frozen=True)
class TwoRopes(llama.Llama):
    #: The RoPE of `windowed_layers`.
    window_rope: RopeConfig | None = None

    def rope_of(self, layer: int) -> RopeConfig:
        return self.window_rope if self.window_rope and layer in self.windowed_layers else self.rope

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.window_rope:
            yield from self.window_rope.problems(self.head_dim)
            if self.window_rope.dim != self.rope.dim or self.window_rope.long_divisors:
                yield "window_rope must rotate as many elements as rope, and cannot be longrope"
