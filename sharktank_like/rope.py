"""Rotary position embeddings: from a checkpoint's settings to the frequencies that the model uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .ops import RopeTable


@dataclass(frozen=True)
class RopeConfig:
    """Pair `i` of a head is its elements `i` and `i + dim / 2`, as in Hugging Face checkpoints."""

    theta: float
    #: How many of a head's elements rotate.
    dim: int
    #: A key of `SCALINGS`.
    scaling: str = "default"
    factor: float = 1.0
    original_max_len: int = 0
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0

    def table(self) -> RopeTable:
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32) / self.dim
        return SCALINGS[self.scaling](self, 1.0 / self.theta**exponents)

    def problems(self, head_dim: int) -> Iterator[str]:
        if self.scaling not in SCALINGS:
            yield f"the RoPE scaling {self.scaling!r} is unknown. Supported: {', '.join(SCALINGS)}"
        if self.dim % 2 or not 0 < self.dim <= head_dim:
            yield f"RoPE cannot rotate {self.dim} elements of a head of {head_dim} in pairs"
        if self.theta <= 0 or self.factor <= 0:
            yield "RoPE's theta and factor must be positive"
        if self.scaling == "llama3" and not (
            self.original_max_len > 0 and self.low_freq_factor < self.high_freq_factor
        ):
            yield "llama3 RoPE scaling needs the original length, and low_freq_factor below high_freq_factor"


def _default(rope: RopeConfig, frequencies: Tensor) -> RopeTable:
    return RopeTable(tuple(frequencies.tolist()))


def _llama3(rope: RopeConfig, frequencies: Tensor) -> RopeTable:
    turns = rope.original_max_len / (2 * math.pi / frequencies)
    kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    return _default(rope, (1 - kept) * frequencies / rope.factor + kept * frequencies)


SCALINGS: dict[str, Callable[[RopeConfig, Tensor], RopeTable]] = {"default": _default, "llama3": _llama3}
