"""Meta's `fbgemm_fp8`: a scale for each weight row and for each token."""

from __future__ import annotations

from ...fields import Fields
from .scheme import Scheme


def read(table: Fields) -> Scheme:
    """`activation_scale_ub` makes fbgemm clip a token's outliers. Our scale covers them instead."""
    return Scheme.of("row", "dynamic")
