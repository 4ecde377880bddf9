"""`--merge-lora`: adds an adapter to a checkpoint's weights, one matrix at a time as it is loaded."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from sharktank_like import quantize
from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.quantize.ranges import narrow
from sharktank_like.tensor_names import WEIGHT
from tank_runtime.errors import OptionError
from tank_runtime.lora import Factors, read_adapter

from .describing import lora_order, lora_sites


def merge_lora(source: Checkpoint, options: Mapping[str, Any]) -> Checkpoint:
    """Returns `source` with the adapter `options["merge_lora"]` in its weights, ready to be quantized."""
    path, config = options["merge_lora"], source.config
    if not source.has_weights:
        raise OptionError("--merge-lora needs weights, and a preset has none.")
    adapter = read_adapter(path, lora_sites(config), lora_order(config))
    stored = {name: (config.lm_head_name if name == "output" else name) + WEIGHT for name in adapter}
    if any(key not in source.tensors for key in stored.values()):
        if options["quant"] == "keep":
            raise OptionError(
                "--merge-lora changes weights that the source has already quantized. Say how to store them "
                "again with --quant, or keep them as they are and apply the adapter at run time with --lora."
            )
        source = quantize.dequantize(source, options.get("dtype", source.dtype))
    tensors = dict(source.tensors)
    for name, factors in adapter.items():
        weight = source.tensors[stored[name]]
        dtype = options.get("dtype", weight.type.dtype)
        tensors[name + WEIGHT] = weight.map(functools.partial(_merged, name, factors, dtype), dtype)
    # An adapted head no longer equals the embedding.
    config = replace(config, tied_embeddings=config.tied_embeddings and "output" not in adapter)
    return replace(source, config=config, tensors=tensors)


def _merged(name: str, factors: Mapping[int, Factors], dtype: str, weight: torch.Tensor) -> torch.Tensor:
    wide = weight.to(torch.float32, copy=True)
    for expert, (a, b) in factors.items():
        wide.narrow(0, expert * len(b), len(b)).addmm_(torch.tensor(b), torch.tensor(a))
    return narrow(wide, f"With --merge-lora, {name}", dtype)
