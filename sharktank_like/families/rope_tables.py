"""RoPE as the tables of a config.json. `rope_settings.py` reads them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from ..layers.rope import RopeConfig, yarn_magnitude

_ORIGINAL = "original_max_position_embeddings"


def rope_table(rope: RopeConfig, head_dim: int) -> dict[str, Any]:
    table: dict[str, Any] = {"rope_type": rope.scaling, "rope_theta": float(rope.theta)}
    if rope.dim != head_dim:
        # Readers round the product down.
        share = rope.dim / head_dim
        table["partial_rotary_factor"] = (
            share if int(head_dim * share) == rope.dim else math.nextafter(share, 1)
        )
    if rope.scaling in ("linear", "llama3", "yarn"):
        table["factor"] = float(rope.factor)
    if rope.scaling in ("llama3", "yarn", "longrope"):
        table[_ORIGINAL] = rope.original_max_len
    if rope.scaling == "llama3":
        table |= {"low_freq_factor": rope.low_freq_factor, "high_freq_factor": rope.high_freq_factor}
    if rope.scaling == "yarn":
        table |= {"beta_fast": rope.beta_fast, "beta_slow": rope.beta_slow, "truncate": rope.truncate}
        if not math.isclose(rope.magnitude, yarn_magnitude(rope.factor), rel_tol=1e-6):
            table["attention_factor"] = rope.magnitude
    if rope.scaling == "longrope":
        table |= {"short_factor": list(rope.divisors), "long_factor": list(rope.long_divisors)}
        table["attention_factor"] = rope.magnitude
    return table


def rope_keys(table: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 ignores `rope_parameters`, so the same table also goes under the keys that it reads."""
    plain = {key: table[key] for key in ("rope_theta", "partial_rotary_factor", _ORIGINAL) if key in table}
    return plain | {
        "rope_parameters": table,
        "rope_scaling": None if table["rope_type"] == "default" else table,
    }


def with_named_scaling(rope: RopeConfig, max_seq_len: int) -> RopeConfig:
    """A GGUF file has only a divisor for each frequency. This finds Llama 3's settings behind them.

    Any other divisors become a longrope whose two lists are the same.
    """
    if rope.scaling != "divisors":
        return rope
    wanted = torch.tensor(rope.table().frequencies)
    llama3 = replace(rope, scaling="llama3", divisors=(), low_freq_factor=1.0, high_freq_factor=4.0)
    for length in (8192, *(2**power for power in range(1, 24))):
        guess = replace(llama3, factor=round(max(rope.divisors), 4), original_max_len=length)
        if rope.magnitude == 1 and torch.allclose(torch.tensor(guess.table().frequencies), wanted, 1e-5, 0):
            return guess
    return replace(rope, scaling="longrope", long_divisors=rope.divisors, original_max_len=max_seq_len)
