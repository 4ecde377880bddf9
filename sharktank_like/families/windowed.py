"""Families whose windowed layers have a RoPE of their own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..layers.rope import RopeConfig
from . import llama
from .folder_style import window_types
from .rope_tables import rope_table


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


def settings(config: TwoRopes) -> dict[str, Any]:
    """Returns the keys of config.json that give each kind of layer its RoPE."""
    ropes = {"full_attention": config.rope, "sliding_attention": config.window_rope or config.rope}
    tables = {kind: rope_table(rope, config.head_dim) for kind, rope in ropes.items()}
    return {"rope_parameters": tables, "rope_scaling": None, **window_types(config)}
