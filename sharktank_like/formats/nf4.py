"""bitsandbytes' two 4-bit formats. Their levels are f32 values from -1 to 1, which no byte can stand for."""

from __future__ import annotations

import torch

from .grouped import Factor, Grouped

#: These are quantiles of the normal distribution.
_NORMAL = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023,
    1.0,
)  # fmt: skip
_FLOATS = (torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12).tolist()


def _storage(name: str, table: tuple[float, ...]) -> Grouped:
    return Grouped(name, bits=4, factors=(Factor("scale", "f32"),), table=table, activations=("wide",))


NF4, FP4 = _storage("nf4", _NORMAL), _storage("bnb_fp4", (*_FLOATS, *(-level for level in _FLOATS)))
