"""The launches that add adapters to the products of experts or of heads."""

from __future__ import annotations

from sharktank_like import ops
from sharktank_like.ops.lora import LowRank

from ...index import ceil_div
from ...recorder import Buffer, Operands, Recorder
from .matrices import whole_row

_BLOCK = 512


def add_low_rank(
    layout: LowRank, r: Recorder, t: Operands, x: Buffer, out: Buffer, per_row: int, sharing: int = 1,
    x_stride: int = 0, offset: int = 0, ids: Buffer | None = None, norm: ops.Norm | None = None,
) -> None:  # fmt: skip
    """Adds to `out`, which has `per_row` products for each row. The kernels explain the other arguments."""
    products, (_, rank, width) = t.rows.shape[0] * per_row, t.adapters.shape
    shared = {"rows": t.rows, "ids": ids, "adapters": t.adapters, "column": t.column + offset}
    shared |= {"rank": rank, "width": width, "PER_ROW": per_row}
    shrunk = r.scratch("f32", products, rank)
    r.launch(
        "low_rank.shrink", [products, rank],
        x=x, norm=t.norm if norm else None, out=shrunk, EPS=norm.eps if norm else 0.0,
        K=layout.inputs, SHRINK_AT=layout.shrink_at, SHRINK_STEP=layout.shrink_step,
        SHARING=sharing, X_STRIDE=x_stride or layout.inputs, **shared, **whole_row(layout.inputs),
    )  # fmt: skip
    r.launch(
        "low_rank.expand", [products, ceil_div(layout.outputs, _BLOCK)], shrunk=shrunk, out=out,
        N=layout.outputs, EXPAND_AT=layout.expand_at, EXPAND_STEP=layout.expand_step, BLOCK=_BLOCK, **shared,
    )  # fmt: skip
