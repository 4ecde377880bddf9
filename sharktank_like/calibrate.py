"""Measures how large a model's activations get, with one layer in memory at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tank_runtime.errors import SourceError

from . import ops
from .checkpoint import Checkpoint
from .config import GROUPS
from .eager import sequence_step
from .model import Transformer
from .progress import progress

_GROUP_OF = {name: group for group, names in GROUPS.items() for name in (group, *names)}


@torch.no_grad()
def measure_ranges(checkpoint: Checkpoint, sequences: Sequence[Sequence[int]]) -> dict[str, float]:
    """The largest magnitude in the input of each `blk.N.GROUP`, and in the keys and values of `blk.N`."""
    ranges: dict[str, float] = {}

    def observe(site: str, op: ops.Op, operands: dict[str, Any], result: Any) -> None:
        blk, _, name = site.rpartition(".")
        if isinstance(op, ops.Linear):
            key, values = f"{blk}.{_GROUP_OF[name]}", op.normalized(operands)
        elif isinstance(op, ops.Attention):
            key, values = blk, torch.stack(op.rotated(operands)[1:])
        else:
            return
        largest = values.abs().max().item()
        if not math.isfinite(largest):
            raise SourceError(f"The input of {site} is not finite. The weights before it are damaged.")
        ranges[key] = max(ranges.get(key, 0.0), largest)

    parameter = functools.cache(lambda name: checkpoint.tensors[name].load())
    model = Transformer(checkpoint, parameter=parameter, observer=observe)
    page_counts = [-(-len(tokens) // model.numerics.page_size) for tokens in sequences]
    # A block reads only what the same call wrote, so the sequences can share their pages.
    cache = model.new_cache(max(page_counts) + 1)
    steps = [sequence_step(t, range(1, n + 1), cache) for t, n in zip(sequences, page_counts, strict=True)]
    hidden = [model.embed(step) for step in steps]
    with progress("Calibrating", checkpoint.config.layers, "layer") as bar:
        for layer in range(checkpoint.config.layers):
            parameter.cache_clear()
            for i, step in enumerate(steps):
                hidden[i] = model.block(layer, hidden[i], step)
            bar.update()
    return ranges
