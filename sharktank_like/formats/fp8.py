"""E4M3, as NVIDIA has it (fn) and as gfx942 has it (fnuz). A code is one byte."""

from __future__ import annotations

import functools

from .base import SmallFloat

_E4M3 = functools.partial(
    SmallFloat,
    scale_dtype="f32",
    decoder="fp8",
    scalings=("tensor", "row", "block"),
    activations=("wide", "static", "dynamic", "pow2"),
    mantissa_bits=3,
)
FN = _E4M3("fp8_fn", "fp8_fn", largest=448.0, smallest_normal=2.0**-6, seeded_rms=64.0)
FNUZ = _E4M3("fp8_fnuz", "fp8_fnuz", largest=240.0, smallest_normal=2.0**-7, seeded_rms=32.0)
