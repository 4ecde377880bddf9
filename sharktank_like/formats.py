"""Number formats: how weights and activations are rounded, stored and read back."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .tensors import DTYPES, FP8, TensorType

LARGEST = {"fp8_fn": 448.0, "fp8_fnuz": 240.0, "fp6": 28.0, "f16": 65504.0}
#: The smallest normal value, and the bits of the mantissa.
_GRIDS = {"fp8_fn": (2.0**-6, 3), "fp8_fnuz": (2.0**-7, 3), "fp6": (2.0**-2, 2)}
#: Keeps the scale of an all-zero row positive.
SMALLEST_AMAX = 1e-12


@dataclass(frozen=True)
class WeightFormat:
    """How a linear stores its `[outputs, inputs]` matrix, and how it rounds its input."""

    #: A wide dtype, an fp8 dtype or "fp6". The value of a code is the code times its scale.
    storage: str
    #: What one scale covers: "none" (wide storage), "tensor", "row" or "block".
    scaling: str = "none"
    #: Rows and columns of a block.
    block: tuple[int, int] | None = None
    #: "wide", or fp8 with a scale that is "static", or per token and "dynamic" or "pow2".
    activations: str = "wide"

    def codes_type(self, outputs: int, inputs: int) -> TensorType:
        if self.storage == "fp6":
            return TensorType((outputs, inputs // 4 * 3), "u8")
        return TensorType((outputs, inputs), self.storage)

    def scale_type(self, outputs: int, inputs: int) -> TensorType:
        dtype = "f16" if self.storage == "fp6" else "f32"
        if self.block:
            return TensorType((-(-outputs // self.block[0]), -(-inputs // self.block[1])), dtype)
        return TensorType((outputs, 1) if self.scaling == "row" else (), dtype)

    def code_values(self, codes: Tensor) -> Tensor:
        """The stored matrix in f32, before scaling."""
        return unpack_fp6(codes) if self.storage == "fp6" else codes.float()

    def dequantize(self, codes: Tensor, scale: Tensor | None) -> Tensor:
        """The matrix in f32."""
        values = self.code_values(codes)
        if scale is None:
            return values
        if self.block:
            (down, across), (height, width) = scale.shape, self.block
            tiled = scale[:, None, :, None].expand(down, height, across, width)
            scale = tiled.reshape(down * height, across * width)[: values.shape[0], : values.shape[1]]
        return values * scale.float()


def saturate(values: Tensor, dtype: str) -> Tensor:
    """Casts to `dtype`. A plain cast turns what is too large into NaN or infinity; this clamps it."""
    if dtype in FP8 or dtype == "f16":
        values = values.clamp(-LARGEST[dtype], LARGEST[dtype])
    return values.to(DTYPES[dtype])


def scale_for(amax: Tensor, storage: str, pow2: bool = False) -> Tensor:
    """The scale that brings magnitudes up to `amax` into the range of `storage`."""
    amax = amax.float().clamp(min=SMALLEST_AMAX)
    if pow2:
        return torch.pow(2.0, -torch.log2(LARGEST[storage] / amax).floor())
    return amax / LARGEST[storage]


def nearest_values(values: Tensor, storage: str) -> Tensor:
    """The nearest values of fp8 or fp6, in f32: ties go to even, and what is too large is clamped.

    Adding a large number drops a value's low bits. That is several times faster than a cast and one back.
    """
    smallest_normal, mantissa_bits = _GRIDS[storage]
    clamped = values.float().clamp(-LARGEST[storage], LARGEST[storage])
    binade = (clamped.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=smallest_normal)
    large = binade.mul_(1.5 * 2 ** (23 - mantissa_bits))
    return clamped.add_(large).sub_(large).copysign_(values)


def pack_fp6(values: Tensor) -> Tensor:
    """Rounds `[rows, K]` to E3M2 and packs it into `[rows, 3K/4]` bytes.

    A code in the form `s00eeemm` is the high byte of the f16 that holds its value times 2**-12. The first
    three quarters of a row are stored so. Bits 5 and 6 of those bytes hold the last quarter: its `mm` in
    the first, the low two `e` in the second, and `s` and the high `e` in the third.
    """
    halves = (nearest_values(values, "fp6") * 2.0**-12).to(torch.float16)
    a, b, c, d = (halves.view(torch.int16) >> 8).to(torch.uint8).chunk(4, dim=-1)
    spare = ((d & 0x03) << 5, (d & 0x0C) << 3, ((d & 0x10) << 1) | ((d & 0x80) >> 1))
    return torch.cat([a | spare[0], b | spare[1], c | spare[2]], dim=-1)


def unpack_fp6(packed: Tensor) -> Tensor:
    """The f32 values of what `pack_fp6` wrote."""
    quarter = packed.shape[-1] // 3
    a, b, c = (packed[..., i * quarter : (i + 1) * quarter].to(torch.int32) for i in range(3))
    d = ((a >> 5) & 0x03) + ((b >> 3) & 0x0C) + ((c >> 1) & 0x10) + (c & 0x40) * 2
    codes = torch.cat([a, b, c, d], dim=-1)
    exponent, mantissa = ((codes >> 2) & 7).float(), (codes & 3).float()
    # Subnormal codes have no leading one, and the step of exponent 1.
    magnitude = (mantissa + 4 * exponent.clamp(max=1)) * torch.pow(2.0, exponent.clamp(min=1) - 5)
    return torch.where(codes >= 0x80, -magnitude, magnitude)
