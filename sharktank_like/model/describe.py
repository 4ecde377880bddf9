"""A checkpoint as plain data, for `tank inspect`."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from ..tensor_names import CODES, INPUT_SCALE, KV_SCALE, SCALE
from .checkpoint import Checkpoint


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    """Loads only the scales. Codes and scales alike report the range of their scale."""
    tensors = []
    for name, tensor in checkpoint.tensors.items():
        kind, matrix = tensor.type, name.removesuffix(CODES)
        scale = matrix + SCALE if name != matrix else name
        scales = {}
        if checkpoint.has_weights and scale.endswith((SCALE, INPUT_SCALE, KV_SCALE)):
            values = _scales(checkpoint, scale)
            scales = {"count": values.numel(), "min": values.min().item(), "max": values.max().item()}
        form = checkpoint.weight_format(matrix).in_words() if name != matrix else kind.dtype
        about = {"name": name, "shape": list(kind.shape), "dtype": kind.dtype, "bytes": kind.nbytes}
        tensors.append(about | {"format": form, "scales": scales})
    return {
        "config": {
            k: v
            for k, v in dataclasses.asdict(checkpoint.config).items()
            if k not in ("sections", "final", "paths")
        },
        "dtype": checkpoint.dtype,
        "has_weights": checkpoint.has_weights,
        **({"tower": dataclasses.asdict(checkpoint.tower.config)} if checkpoint.tower else {}),
        "assets": sorted(checkpoint.assets),
        "sampling": checkpoint.sampling.as_options(),
        **dict(zip(("parameters", "active_parameters"), checkpoint.config.parameter_counts(), strict=True)),
        "bytes": checkpoint.nbytes,
        "tensors": tensors,
        "quantization_errors": checkpoint.quantization_errors(),
    }


def _scales(checkpoint: Checkpoint, name: str) -> Tensor:
    """Loads a tensor of scales. Where a format has two levels of scales, returns the outer ones."""
    values, matrix = checkpoint.tensors[name].load(), name.removesuffix(SCALE)
    if matrix == name or not (form := checkpoint.formats[matrix]).group:
        return values
    outputs, inputs = checkpoint.config.matrices()[matrix]
    factors = form.grouped.unpack_factors(values, inputs, form.group)
    return factors.get("outer_scale", factors["scale"])[:outputs]
