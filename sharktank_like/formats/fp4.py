"""E2M1 codes: MXFP4 has a power of two for each 32, and NVFP4 an E4M3 for each 16 under one f32."""

from __future__ import annotations

from .grouped import WHOLE_ROW, Factor, Grouped

#: The values are doubled, which makes them integers. Bit 3 of a code is its sign.
_DOUBLED, _ZERO = (0, 1, 2, 3, 4, 6, 8, 12), 12
_TABLE = tuple(_ZERO + sign * value for sign in (1, -1) for value in _DOUBLED)

MXFP4 = Grouped(
    "mxfp4", bits=4, group=32, factors=(Factor("scale", "e8m0"),), table=_TABLE, zero=_ZERO, unit=0.5
)
NVFP4 = Grouped(
    "nvfp4",
    bits=4,
    group=16,
    factors=(Factor("scale", "fp8_fn"), Factor("outer_scale", "f32", WHOLE_ROW)),
    table=_TABLE,
    zero=_ZERO,
    unit=0.5,
)
