"""The kernels of a gated delta net."""

from __future__ import annotations

from functools import partial

from triton import next_power_of_2

from sharktank_like import ops

from ...index import ceil_div
from ...recorder import Operands, Recorder
from ..delta_net import Shape
from ..tiles import Tiles

#: The heads of a row that one program convolves or norms, and the columns of a state that one updates.
_HEADS, _COLUMNS = 4, 32


def plan(op: ops.DeltaNet, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows, keys = t.rows.shape[0], max(16, next_power_of_2(op.key_dim))
    shape = Shape(
        op.key_heads, op.value_heads, op.key_dim, op.value_dim, op.taps, op.layers, op.page_size, op.tiled,
        op.channels, op.width, op.norm.eps,
    )  # fmt: skip
    shared = {"rows": t.rows, "pages": t.pages, "cache": t.cache, "layer": t.layer, "S": shape}
    mixed, raw = r.scratch("f32", rows, op.channels), r.scratch("f32", rows, op.width)
    r.launch(
        "delta_net.convolve", [rows, ceil_div(2 * op.key_heads + op.value_heads, _HEADS)], ("mixed",),
        qkvz=t.qkvz, conv=t.conv, mixed=mixed, row_count=rows, **shared,
        HEADS=_HEADS, BLOCK=next_power_of_2(max(op.key_dim, op.value_dim)),
    )  # fmt: skip
    grid, given = [op.value_heads, ceil_div(op.value_dim, _COLUMNS)], {"mixed": mixed, "raw": raw, "ba": t.ba}
    given |= {"decay": t.decay, "step_bias": t.step_bias, "BK": keys, "BV": _COLUMNS, **shared}
    r.when(
        t.decode_rows, partial(r.launch, "delta_net.step", [*grid, t.decode_rows], ("cache", "raw"), **given)
    )
    given |= {
        "first_row": t.decode_rows,
        "row_count": rows,
        "BM": 32,
        "EXACT": op.dtype == "f32",
        "STAGES": 1,
    }
    r.when(rows - t.decode_rows, partial(r.launch, "delta_net.chunks", grid, ("cache", "raw"), **given))
    programs = -(-op.value_heads // _HEADS)
    r.launch(
        "delta_net.finish", [rows, programs], ("cache", "out"),
        raw=raw, qkvz=t.qkvz, norm=t.norm, out=t.out, row_count=rows, **shared,
        HEADS=_HEADS, BLOCK=next_power_of_2(op.value_dim), SHARE=next_power_of_2(-(-op.channels // programs)),
    )  # fmt: skip
