"""The kernels of the recurrent layers. The first `decode_rows` rows go one by one, and the rest in chunks."""

from __future__ import annotations

from functools import partial
from typing import Any

from triton import next_power_of_2

from sharktank_like import ops

from ...index import ceil_div
from ...recorder import Operands, Recorder
from ...recurrence import state_layout
from .. import delta_net as delta_net_kernels
from .. import mamba2 as mamba2_kernels
from ..tiles import Tiles
from .matrices import whole_row

#: The heads of a row that one program convolves or norms, and the columns of a state that one updates.
_HEADS, _COLUMNS = 4, 32
_CHANNELS = 512


def _batch(op: ops.Recurrence, t: Operands) -> dict[str, Any]:
    given = {"rows": t.rows, "pages": t.pages, "cache": t.cache, "layer": t.layer}
    return given | {"row_count": t.rows.shape[0], "L": state_layout(op)}


def _chunks(op: ops.Recurrence, t: Operands) -> dict[str, Any]:
    return {"first_row": t.decode_rows, "BM": 32, "EXACT": op.dtype == "f32", "STAGES": 1}


def delta_net(op: ops.DeltaNet, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows, raw = t.rows.shape[0], r.scratch("f32", t.rows.shape[0], op.width)
    shape = delta_net_kernels.Shape(
        op.key_heads, op.value_heads, op.key_dim, op.value_dim, op.tiled, op.channels, op.width, op.norm.eps
    )
    shared, inputs = _batch(op, t) | {"S": shape}, {"qkvz": t.qkvz, "conv": t.conv}
    given = {"raw": raw, "ba": t.ba, "decay": t.decay, "step_bias": t.step_bias, **shared}
    given |= {"BK": max(16, next_power_of_2(op.key_dim)), "BV": _COLUMNS}
    grid, writes = [op.value_heads, ceil_div(op.value_dim, _COLUMNS)], ("cache", "raw")

    def runs() -> None:
        mixed = r.scratch("f32", rows, op.channels)
        r.launch(
            "delta_net.convolve", [rows - t.decode_rows, ceil_div(2 * op.key_heads + op.value_heads, _HEADS)],
            ("mixed",), mixed=mixed, first_row=t.decode_rows, **inputs, **shared,
            HEADS=_HEADS, BLOCK=next_power_of_2(max(op.key_dim, op.value_dim)),
        )  # fmt: skip
        r.launch("delta_net.chunks", grid, writes, mixed=mixed, **given, **_chunks(op, t))

    r.when(
        t.decode_rows, partial(r.launch, "delta_net.step", [*grid, t.decode_rows], writes, **inputs, **given)
    )
    r.when(rows - t.decode_rows, runs)
    programs = -(-op.value_heads // _HEADS)
    r.launch(
        "delta_net.finish", [rows, programs], ("cache", "out"),
        raw=raw, qkvz=t.qkvz, norm=t.norm, out=t.out, **shared,
        HEADS=_HEADS, BLOCK=next_power_of_2(op.value_dim), SHARE=next_power_of_2(-(-op.channels // programs)),
    )  # fmt: skip


def mamba2(op: ops.Mamba2, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows, raw, batch = t.rows.shape[0], r.scratch("f32", t.rows.shape[0], op.width), _batch(op, t)
    shape = mamba2_kernels.Shape(op.heads, op.head_dim, op.groups, op.state_size, op.width, op.norm.eps)
    shared, conv = batch | {"x": t.x, "raw": raw, "S": shape}, {"conv": t.conv, "conv_bias": t.conv_bias}
    given = {"decay": t.decay, "step_bias": t.step_bias, "skip": t.skip, **shared}
    given |= {"BK": max(16, next_power_of_2(op.state_size)), "BV": _COLUMNS}
    grid, writes = [op.heads, ceil_div(op.head_dim, _COLUMNS)], ("cache", "raw")

    def runs() -> None:
        mixed = r.scratch("f32", rows, op.channels)
        r.launch(
            "mamba2.convolve", [rows - t.decode_rows, ceil_div(op.channels, _CHANNELS)], ("mixed",),
            x=t.x, mixed=mixed, first_row=t.decode_rows, **conv, **batch, BLOCK=_CHANNELS,
        )  # fmt: skip
        r.launch("mamba2.chunks", grid, writes, mixed=mixed, **given, **_chunks(op, t))

    r.when(t.decode_rows, partial(r.launch, "mamba2.step", [*grid, t.decode_rows], writes, **conv, **given))
    r.when(rows - t.decode_rows, runs)
    share = whole_row(-(-op.channels // op.groups))
    r.launch(
        "mamba2.finish", [rows, op.groups], ("cache", "out"), norm=t.norm, out=t.out, **shared,
        BLOCK=next_power_of_2(op.width // op.groups), SHARE=share["BLOCK"], WARPS=max(4, share["WARPS"]),
    )  # fmt: skip


def short_conv(op: ops.ShortConv, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows, across = t.rows.shape[0], ceil_div(op.channels, _CHANNELS)
    shared = _batch(op, t) | {"x": t.x, "BLOCK": _CHANNELS}
    r.launch(
        "short_conv.convolve", [rows, across], ("cache", "out"),
        conv=t.conv, conv_bias=t.conv_bias, out=t.out, decode_rows=t.decode_rows, **shared,
    )  # fmt: skip
    others = rows - t.decode_rows
    finish = partial(r.launch, "short_conv.finish", [others, across], ("cache",), first_row=t.decode_rows)
    r.when(others, partial(finish, **shared))
