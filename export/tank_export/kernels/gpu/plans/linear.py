"""The kernels of a linear, by its number of rows."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from sharktank_like import ops
from sharktank_like.formats import WeightFormat

from ...index import ceil_div, smaller, within
from ...recorder import Buffer, Operands, Recorder
from ..tiles import Choice, Tile, Tiles, swaps
from . import hopper
from .matrices import Interleave, columns_of, decoding, for_gpu, needs_rounding, rounded_rows, row_products

_WIDENING_TILE = {"BN": 64, "BK": 128}


def plan(op: ops.Linear, r: Recorder, t: Operands, tiles: Tiles) -> None:
    launcher, above = _Launcher(for_gpu(op), r, t, tiles), 0
    for limit, choice in tiles.choices(launcher.op).items():
        launch = partial(getattr(launcher, choice.kernel), choice, above, limit)
        r.when(within(launcher.rows, above, limit), launch)
        above = limit or above


class _Launcher:
    """Has a method for each `Choice.kernel`, which launches it for rows from `above + 1` to `limit`."""

    def __init__(self, op: ops.Linear, r: Recorder, t: Operands, tiles: Tiles) -> None:
        self.op, self.r, self.t, self.tiles = op, r, t, tiles
        self.rows, self.outputs, self.columns = t.x.shape[0], sum(op.out_features), columns_of(op)
        self.stored = {"weight": t.weight0, "scale": t.scale0}
        self.decoded = self.stored | decoding(op, tiles.inline_ptx)
        self.finish = {
            "bias": t.bias0,
            "delta": t.delta or r.unread(t.out, "f32"),
            "has_delta": int(op.delta),
        }
        self.finish |= {"residual": t.residual, "out": t.out, "rows": self.rows, "C": self.columns}

    def matvec(self, choice: Choice, above: int, limit: int) -> None:
        t = self.t
        self.r.launch(
            "linear.matvec", [ceil_div(self.outputs, choice.tile["BN"])],
            x=t.x, norm=t.norm, order=t.order, **self.stored, **self.finish,
            **row_products(self.op, self.tiles.inline_ptx), BM=limit, **choice.tile,
        )  # fmt: skip

    def matmul(self, choice: Choice, above: int, limit: int | None) -> None:
        tile = choice.tile | {"SWAP": swaps(self.op, self.tiles.target, choice.tile)}
        self._product("linear.matmul", tile, limit, self._inputs(self.op, limit) | self.decoded | tile)

    def widened(self, choice: Choice, above: int, limit: None) -> None:
        op, plain = self.op, replace(self.op, format=WeightFormat(self.op.dtype))
        # This takes no memory in a step that has too few rows for it.
        wide = self.r.scratch(op.dtype, smaller(1, self.rows // (above + 1)), self.outputs, op.in_features)
        span = op.in_features // op.format.stored.segments
        grid = [ceil_div(span, _WIDENING_TILE["BK"]), ceil_div(self.outputs, _WIDENING_TILE["BN"])]
        self.r.launch("linear.widen_matrix", grid, **self.decoded, out=wide, N=self.outputs, **_WIDENING_TILE)
        decoder, product = decoding(plain, False), self.tiles.choices(plain)[None]
        given = self._inputs(op, limit) | {"weight": wide, "C": self.columns._replace(alternate=1)}
        given |= {"M": decoder["M"]} if op.format.group else {"scale": self.t.scale0, "M": self.decoded["M"]}
        if product.kernel == "paired":
            hopper.launch_paired(plain, self.r, self.tiles, product, **self.finish | given)
        else:
            self._product(
                "linear.matmul", product.tile, None, decoder | given | product.tile | {"SWAP": False}
            )

    def few_rows(self, choice: Choice, above: int, limit: int | None) -> None:
        op = self.op.with_wide_inputs()
        arguments = (
            self._inputs(op, limit, hopper.interleave(op, choice))
            | self.stored
            | hopper.constants(op, choice)
        )
        self._product("hopper.products.linear", choice.tile, limit, arguments)

    many_rows = few_rows

    def blocks(self, choice: Choice, above: int, limit: None) -> None:
        arguments: dict[str, Any] = self._inputs(self.op, limit) | self.stored | self.finish
        hopper.launch_blocks(self.op, self.r, self.tiles, choice, ceil_div(self.rows, 128), **arguments)

    def paired(self, choice: Choice, above: int, limit: int | None) -> None:
        arguments: dict[str, Any] = self._inputs(self.op, limit) | self.stored | self.finish
        hopper.launch_paired(self.op, self.r, self.tiles, choice, **arguments, M=self.decoded["M"])

    def _inputs(self, op: ops.Linear, limit: int | None, interleave: Interleave = None) -> dict[str, Buffer]:
        if not (interleave or needs_rounding(op)):
            return {"x": self.t.x}
        given = {
            name: getattr(self.t, name)
            for name in ("x", "norm", "order", "input_scale")
            if name in op.inputs()
        }
        few = limit is not None and limit <= 256
        return rounded_rows(op, self.r, self.tiles, self.rows, interleave, few, **given)

    def _product(self, source: str, tile: Tile, limit: int | None, arguments: dict[str, Any]) -> None:
        r, rows, splits, across = self.r, self.rows, tile["SPLITS"], ceil_div(self.outputs, tile["BN"])
        grid = [ceil_div(rows, tile["BM"]), across, splits]
        if splits == 1:
            r.launch(source, grid, **self.finish | arguments)
            return
        assert limit, "Splitting K needs a bounded number of rows."
        partials = r.scratch("f32", smaller(rows, limit), across * splits * tile["BN"])
        r.launch(source, grid, **arguments, out=partials, rows=rows, has_delta=0, C=self.columns)
        sizes = {"BM": 8, "BN": tile["BN"], "SPLITS": splits, "WARPS": 4}
        r.launch("linear.sum_splits", [ceil_div(rows, 8), across], partials=partials, **self.finish, **sizes)
