"""Puts codes and their factors together as the blocks of a GGUF file. `formats/ggml.py` takes them apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..formats import ggml
from ..formats.grouped import join_bytes

#: tank can round to these types, and write them.
WRITTEN = (
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "iq4_nl", "mxfp4"),
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0"),
)


def join_blocks(kind: str, codes: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
    """Returns the bytes of the rows that have these codes, given as a byte each, and these factors."""
    block = ggml.BLOCKS[kind]
    bits, low = block.storage.bits, block.storage.low_bits
    codes = codes.unflatten(1, (-1, 256 if "outer_scale" in factors else 32))
    by_block = {role: values.reshape(*codes.shape[:2], -1) for role, values in factors.items()}
    fields = {"low": codes ^ 0x80 if bits == 8 else join_bytes(codes, low, block.runs[0])}
    if bits > low:
        fields["high"] = join_bytes(codes >> low, bits - low, block.runs[1])
    if "s" in block.sizes:
        fields["s"] = _SMALL_SCALES[kind](by_block["scale"], by_block.get("minimum", by_block["scale"]))
        halves = {"d": by_block.get("outer_scale"), "m": by_block.get("outer_minimum")}
    else:
        # These types add "m", and `Grouped` subtracts its minimum.
        halves = {"d": by_block["scale"], "m": -by_block.get("minimum", by_block["scale"])}
    fields |= {name: half.view(torch.uint8) for name, half in halves.items() if half is not None}
    return torch.cat([fields[name] for name in block.sizes], 2).flatten(1)


def _q3_k(scales: Tensor, _: Tensor) -> Tensor:
    return torch.cat([join_bytes(scales + 32, 4, 8), join_bytes((scales + 32) >> 4, 2, 4)], -1)


def _q4_k(scales: Tensor, minima: Tensor) -> Tensor:
    whole = [each[..., :4] | (each[..., 4:] >> 4) << 6 for each in (scales, minima)]
    return torch.cat([*whole, (scales[..., 4:] & 15) | minima[..., 4:] << 4], -1)


def _iq4_xs(scales: Tensor, _: Tensor) -> Tensor:
    return torch.cat([join_bytes((scales + 32) >> 4, 2), join_bytes(scales + 32, 4)], -1)


_SMALL_SCALES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "q2_k": lambda scales, minima: scales | minima << 4,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q4_k,
    "q6_k": lambda scales, _: scales,
    "iq4_xs": _iq4_xs,
    "mxfp4": lambda scales, _: scales,
}
