"""Lays adapters out as the one array that the kernels read."""

from __future__ import annotations

import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ..bundle import sizing
from ..bundle.manifest import LanguageModel
from ..machine import hardware
from .factors import read_adapter


def pack_adapters(paths: Iterable[str | os.PathLike[str]], model: LanguageModel) -> NDArray[np.float32]:
    """Returns `[slots, rank, width]`, with the largest rank of any. `LoraSite` describes the last axis."""
    adapters = [read_adapter(path, model.lora_sites, model.lora_order) for path in paths]
    rank = max(len(a) for adapter in adapters for linear in adapter.values() for a, _ in linear.values())
    without_experts, with_experts = model.lora_widths
    changes_experts = any(model.lora_sites[name].experts for adapter in adapters for name in adapter)
    width = with_experts if changes_experts else without_experts
    sizing.require_memory(
        f"A set of {len(adapters)} adapters of rank {rank}",
        4 * len(adapters) * rank * width,
        hardware.host_free_bytes(),
        "Load fewer, or build with --merge-lora.",
    )
    packed = np.zeros((len(adapters), rank, width), np.float32)
    for slot, adapter in zip(packed, adapters, strict=True):
        for name, by_expert in adapter.items():
            site = model.lora_sites[name]
            for expert, (a, b) in by_expert.items():
                start = site.column + expert * (site.inputs + site.outputs)
                columns = slot[: len(a), start : start + site.inputs + site.outputs]
                columns[:, : site.inputs], columns[:, site.inputs :] = a, b.T
    return packed
