"""Rotary position embeddings: from a checkpoint's settings to the frequencies that the model uses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops import RopeTable


@dataclass(frozen=True)
class RopeConfig:
    """Pair `i` of a head is its elements `i` and `i + dim / 2`, as in Hugging Face checkpoints."""

    theta: float
    #: This many of a head's elements rotate.
    dim: int
    #: The scaling is a key of `SCALINGS`.
    scaling: str = "default"
    factor: float = 1.0
    original_max_len: int = 0
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0
    #: The cosines and sines are multiplied by this.
    magnitude: float = 1.0
    #: yarn keeps the pairs that turn `beta_fast` times in the original length, and slows those that turn
    #: fewer than `beta_slow` times. `truncate` rounds those bounds to whole pairs.
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    #: Each frequency is divided by its divisor. longrope takes `long_divisors` beyond the original length.
    divisors: tuple[float, ...] = ()
    long_divisors: tuple[float, ...] = ()

    @functools.lru_cache(maxsize=16)  # noqa: B019
    def table(self) -> RopeTable:
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32) / self.dim
        return SCALINGS[self.scaling](self, 1.0 / self.theta**exponents)

    def scaled_length(self, max_seq_len: int) -> float:
        """Returns how many positions the scaling stretches the trained length to, or 0 if it does not say."""
        return {"yarn": self.original_max_len, "linear": max_seq_len}.get(self.scaling, 0) * self.factor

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
        if self.original_max_len >= 2**31:
            yield "RoPE's original length must be below 2**31"
        if self.magnitude <= 0:
            yield "RoPE's attention factor must be positive"
        if self.scaling in ("yarn", "longrope") and self.original_max_len < 2:
            yield f"{self.scaling} RoPE scaling needs the original length"
        if self.scaling == "yarn" and not (self.theta > 1 and 0 < self.beta_slow <= self.beta_fast):
            yield "yarn RoPE scaling needs theta above 1, and beta_slow from 0 to beta_fast"
        lists = {"divisors": 1, "longrope": 2}.get(self.scaling, 0)
        for index, divisors in enumerate((self.divisors, self.long_divisors)):
            count = self.dim // 2 if index < lists else 0
            if len(divisors) != count or not all(0 < divisor < math.inf for divisor in divisors):
                yield f"{self.scaling} RoPE scaling takes {count} positive factors, and has {len(divisors)}"


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _default(rope: RopeConfig, frequencies: Tensor) -> RopeTable:
    return RopeTable(tuple(frequencies.tolist()), rope.magnitude)


def _linear(rope: RopeConfig, frequencies: Tensor) -> RopeTable:
    return _default(rope, frequencies / rope.factor)


def _divisors(rope: RopeConfig, frequencies: Tensor) -> RopeTable:
    return _default(rope, frequencies / torch.tensor(rope.divisors))


def _llama3(rope: RopeConfig, frequencies: Tensor) -> RopeTable:
    turns = rope.original_max_len / (2 * math.pi / frequencies)
    kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    return _default(rope, (1 - kept) * frequencies / rope.factor + kept * frequencies)


def _yarn(rope: RopeConfig, frequencies: Tensor) -> RopeTable:
    first, last = (
        rope.dim / 2 * math.log(rope.original_max_len / (2 * math.pi * turns), rope.theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dim - 1)
    slowed = ((torch.arange(len(frequencies)) - first) / (last - first or 1e-3)).clamp(0, 1)
    return _default(rope, slowed * frequencies / rope.factor + (1 - slowed) * frequencies)


def _longrope(rope: RopeConfig, frequencies: Tensor) -> RopeTable:
    short, long = (
        tuple((frequencies / torch.tensor(d)).tolist()) for d in (rope.divisors, rope.long_divisors)
    )
    return RopeTable(short, rope.magnitude, long, rope.original_max_len)


SCALINGS: dict[str, Callable[[RopeConfig, Tensor], RopeTable]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "divisors": _divisors,
}
