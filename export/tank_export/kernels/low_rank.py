"""How a backend's plan for experts becomes one that also applies adapters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sharktank_like import ops
from sharktank_like.ops.lora import LowRank

from .recorder import Operands, Recorder

#: This is `AdaptedExperts.low_rank`.
LowRankOf = Callable[[str], tuple[int, LowRank]]


def with_adapters(plan: Callable[..., None]) -> Callable[..., None]:
    """Makes a plan for `AdaptedExperts` of one for `Experts` whose last argument turns the adapters on."""

    def adapted(op: ops.AdaptedExperts, r: Recorder, t: Operands, target: Any) -> None:
        width = t.adapters.shape[2]
        r.when(t.column + 1 - width, lambda: plan(op, r, t, target, None))
        # An adapter adds to gate and up before the activation, so their kernel cannot apply that.
        r.when(width - t.column, lambda: plan(replace(op, joint=False), r, t, target, op.low_rank))

    return adapted
