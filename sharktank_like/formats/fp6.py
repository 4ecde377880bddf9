"""E3M2, four codes in three bytes, with an f16 scale for each row.

A code in the form `s00eeemm` is the high byte of the f16 that holds its value times 2**-12. The first
three quarters of a row are stored so. Bits 5 and 6 of those bytes hold the last quarter: its `mm` in
the first, the low two `e` in the second, and `s` and the high `e` in the third.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .base import SmallFloat


class _Fp6(SmallFloat):
    def pack(self, values: Tensor) -> Tensor:
        halves = (values * 2.0**-12).to(torch.float16)
        a, b, c, d = (halves.view(torch.int16) >> 8).to(torch.uint8).chunk(4, dim=-1)
        spare = ((d & 0x03) << 5, (d & 0x0C) << 3, ((d & 0x10) << 1) | ((d & 0x80) >> 1))
        return torch.cat([a | spare[0], b | spare[1], c | spare[2]], dim=-1)

    def unpack(self, codes: Tensor) -> Tensor:
        quarter = codes.shape[-1] // 3
        a, b, c = (codes[..., i * quarter : (i + 1) * quarter].to(torch.int32) for i in range(3))
        d = ((a >> 5) & 0x03) + ((b >> 3) & 0x0C) + ((c >> 1) & 0x10) + (c & 0x40) * 2
        codes = torch.cat([a, b, c, d], dim=-1)
        exponent, mantissa = ((codes >> 2) & 7).float(), (codes & 3).float()
        # Subnormal codes have no leading one, and the step of exponent 1.
        magnitude = (mantissa + 4 * exponent.clamp(max=1)) * torch.pow(2.0, exponent.clamp(min=1) - 5)
        return torch.where(codes >= 0x80, -magnitude, magnitude)

    def scale_for(self, amax: Tensor, pow2: bool = False) -> Tensor:
        # Small f16 values are coarse. One step up keeps the row's largest weight in range.
        scale = super().scale_for(amax, pow2)
        return torch.where(scale < 2.0**-14, scale + 2.0**-24, scale).half()


FP6 = _Fp6(
    "fp6",
    "u8",
    "f16",
    decoder="fp6",
    planes=3,
    segments=4,
    scalings=("row",),
    largest=28.0,
    smallest_normal=0.25,
    mantissa_bits=2,
    seeded_rms=9.25,
)
