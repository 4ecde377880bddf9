"""Integers of 2 to 8 bits with a float scale for each group, around their middle or a stored zero point."""

from __future__ import annotations

import itertools

from ..tensors import UNQUANTIZED
from .grouped import Factor, Grouped


def name_of(bits: int, scale_dtype: str = "f16", zero_points: bool = False) -> str:
    name = f"int{bits}_zeros" if zero_points else f"int{bits}"
    return name if scale_dtype == "f16" else f"{name}_{scale_dtype}"


def _storage(bits: int, scale_dtype: str, zero_points: bool) -> Grouped:
    scale = Factor("scale", scale_dtype)
    factors = (scale, Factor("zero", "u8")) if zero_points else (scale,)
    zero = 0 if zero_points else 2 ** (bits - 1)
    return Grouped(name_of(bits, scale_dtype, zero_points), bits=bits, factors=factors, zero=zero)


#: A word's planes can hold these, and not 7.
BITS = (2, 3, 4, 5, 6, 8)
STORAGES = [_storage(*choice) for choice in itertools.product(BITS, UNQUANTIZED, (False, True))]
