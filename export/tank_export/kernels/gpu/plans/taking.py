"""The kernels that pick the rows whose logits are wanted, and attention for those rows alone."""

from __future__ import annotations

from sharktank_like import ops

from ...index import ceil_div, larger, smaller
from ...recorder import Buffer, Operands, Recorder
from ..tiles import Tiles
from . import attention

_BLOCK = 1024
#: A row that attends alone costs about as much as this many rows of a prompt.
_ALONE = 64
#: With fewer rows of prompts, picking the others out takes longer than it saves.
_LEAST_ROWS = 512


def _gather(r: Recorder, x: Buffer, indices: Buffer, out: Buffer) -> Buffer:
    width = x.shape[1]
    r.launch(
        "rows.gather", [indices.shape[0], ceil_div(width, _BLOCK)],
        indices=indices, table=x, out=out, STRIDE=1, WIDTH=width, MULTIPLIER=1, BLOCK=_BLOCK,
    )  # fmt: skip
    return out


def take_rows(op: ops.TakeRows, r: Recorder, t: Operands, tiles: Tiles) -> None:
    _gather(r, t.x, t.indices, t.out)


def taken_attention(op: ops.TakenAttention, r: Recorder, t: Operands, tiles: Tiles) -> None:
    inner, rows, taken = op.attention, t.rows.shape[0], t.indices.shape[0]

    def all_rows() -> None:
        out = r.scratch(inner.dtype, rows, op.take.width)
        attention.plan(inner, r, Operands(inner, vars(t) | {"out": out}), tiles)
        _gather(r, out, t.indices, t.out)

    def taken_rows() -> None:
        if inner.writes_cache:
            attention.Launcher(inner, r, t, tiles).store()
        own = {
            name: _gather(r, x, t.indices, r.scratch(x.dtype, taken, x.shape[1]))
            for name, x in (("qkv", t.qkv), ("rope", t.rope), ("rows", t.rows))
        }
        attention.Launcher(
            inner, r, Operands(inner, vars(t) | own | {"decode_rows": taken + 1}), tiles
        ).singly()

    # A row that is taken alone would see nothing ahead of itself.
    if inner.softmax.sees_ahead:
        return all_rows()
    single = smaller(rows, t.decode_rows)
    pays = rows - single + 1 - larger(_LEAST_ROWS, _ALONE * (taken - single))
    r.when(pays, taken_rows)
    r.when(1 - pays, all_rows)
