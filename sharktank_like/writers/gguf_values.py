"""Turns a tensor into the bytes of a GGUF type, and refuses values that the type cannot hold."""

from __future__ import annotations

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from tank_runtime.errors import OptionError

from ..quantize.ranges import RangeCheck

ADVICE = "Use --gguf-type bf16."
_FLOATS = {GgmlType.F32: torch.float32, GgmlType.F16: torch.float16, GgmlType.BF16: torch.bfloat16}
_LARGEST = {GgmlType.F16: 65504, GgmlType.Q8_0: 65504 * 127}
_TOLERANCES = {GgmlType.F16: 0.01, GgmlType.Q8_0: 0.02}
_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "i1", 32)])
_F16_STEP = 2.0**-24


def encode(name: str, values: Tensor, kind: GgmlType) -> np.ndarray:
    """Goes through a matrix some rows at a time, so that it is never whole in f32."""
    rows = values.reshape(-1, values.shape[-1])
    out = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    step = max(1, 2**20 // rows.shape[1])
    check = RangeCheck(name, kind.name, _TOLERANCES.get(kind, 0), ADVICE)
    for start in range(0, len(rows), step):
        chunk, encoded = rows[start : start + step].float().contiguous(), out[start : start + step]
        if not chunk.abs().max() <= _LARGEST.get(kind, torch.finfo(torch.float32).max):
            raise OptionError(f"{name} holds NaN or values too large for {kind.name}. {ADVICE}")
        if kind == GgmlType.Q8_0:
            blocks = _q8_0(chunk.numpy())
            encoded[:] = blocks.view(np.uint8).reshape(encoded.shape)
            stored = torch.from_numpy(blocks["codes"] * blocks["scale"].astype(np.float32)[:, None])
        else:
            stored = chunk.to(_FLOATS[kind])
            encoded[:] = stored.view(torch.uint8).numpy()
        if kind in _TOLERANCES:
            check.add(chunk, stored)
    check.finish()
    return out


def _q8_0(rows: np.ndarray) -> np.ndarray:
    """Returns llama.cpp's blocks, except for those whose scale is only a few steps of f16.

    llama.cpp picks the codes for the exact scale and then rounds the scale, which may even make it zero.
    Here such a scale is rounded up first, and the codes are picked for the result.
    """
    with np.errstate(all="ignore"):
        encoded = gguf.quantize(rows, GgmlType.Q8_0)
    blocks, weights = encoded.reshape(-1).view(_Q8_0_BLOCK), rows.reshape(-1, 32)
    coarse = blocks["scale"] < 64 * _F16_STEP
    scales = np.ceil(np.abs(weights[coarse]).max(1, keepdims=True) / (127 * _F16_STEP)) * _F16_STEP
    blocks["scale"][coarse] = scales[:, 0]
    blocks["codes"][coarse] = np.rint(weights[coarse] / np.maximum(scales, _F16_STEP))
    return blocks
