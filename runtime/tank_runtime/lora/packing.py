"""Lays adapters out as the one array that the kernels read."""

from __future__ import annotations

import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ..bundle import sizing
from ..bundle.manifest import LanguageModel
from ..machine import hardware
from .factors import Base, read_adapter


def pack_adapters(paths: Iterable[str | os.PathLike[str]], model: LanguageModel) -> NDArray[np.float32]:
    """`[slots, rank, lora_width]`, where `rank` is the largest of any. `LoraSite` describes the last axis."""
    linears = {name: (site.outputs, site.inputs) for name, site in model.lora_sites.items()}
    base = Base(model.architecture, model.pools[0].head_dim, linears)
    adapters = [read_adapter(path, base) for path in paths]
    rank = max(len(factors.a) for adapter in adapters for factors in adapter.values())
    sizing.require_memory(
        f"A set of {len(adapters)} adapters of rank {rank}",
        4 * len(adapters) * rank * model.lora_width,
        hardware.host_free_bytes(),
        "Load fewer, or build with --merge-lora.",
    )
    packed = np.zeros((len(adapters), rank, model.lora_width), np.float32)
    for slot, adapter in zip(packed, adapters, strict=True):
        for name, factors in adapter.items():
            site = model.lora_sites[name]
            columns = slot[: len(factors.a), site.column : site.column + site.inputs + site.outputs]
            columns[:, : site.inputs], columns[:, site.inputs :] = factors.a, factors.b.T
    return packed
