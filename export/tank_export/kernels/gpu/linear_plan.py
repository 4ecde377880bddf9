"""The kernels of a linear, by its number of rows."""

from __future__ import annotations

import importlib
import itertools
import struct
from dataclasses import replace
from functools import partial
from typing import Any

from triton import next_power_of_2

from sharktank_like import ops
from sharktank_like.formats import LARGEST, WeightFormat
from sharktank_like.formats.grouped import ROLES
from tank_runtime.errors import CompileError

from ..index import ceil_div, smaller, within
from ..recorder import Function, Operands, Recorder, padded_matrices
from .decoders.grouped import Groups
from .linear import Columns, Decoding, Matrix
from .tiles import FEW_ROWS, Tile, Tiles, operand_dtype, swaps, wide_rows, widens

_WIDENING_TILE = {"BN": 64, "BK": 128}


def matrix_ends(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(padded_matrices(sizes)))


def whole_row(width: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"BLOCK": block, "WARPS": min(16, max(1, block // 1024))}


def groups(form: WeightFormat, inputs: int, ptx: bool) -> Groups:
    stored = form.grouped
    runs = {role: run[:3] for role, run in stored.runs(inputs, form.group).items()}
    return Groups(
        stored.bits, stored.low_bits, stored.zero, stored.unit,
        struct.unpack("<4i", bytes(stored.table)) if stored.table else None, stored.largest_code,
        stored.tile_bytes(inputs, form.group), form.group, ptx=ptx,
        **{role: runs.get(role) for role in ROLES},  # type: ignore[arg-type]
    )  # fmt: skip


def decoding(op: ops.Linear, ptx: bool) -> dict[str, Any]:
    form, stored = op.format, op.format.stored
    if form.block and form.block[1] % 32:
        raise CompileError(
            f"On a GPU, a block of scales must span a multiple of 32 columns, not {form.block[1]}."
        )
    file = importlib.import_module(f"{__package__}.decoders.{stored.decoder}")
    load, factor = ("load_ptx", file.PTX_FACTOR) if ptx and hasattr(file, "load_ptx") else ("load", 1.0)
    return {
        "LOAD": Function(f"decoders.{stored.decoder}.{load}"),
        "D": groups(form, op.in_features, ptx)
        if form.group
        else Decoding(stored.planes, stored.segments, factor, ptx),
        "M": Matrix(op.in_features, form.scaling, *form.block or (0, 0)),
    }


def for_gpu(op: ops.Linear) -> ops.Linear:
    """Only a CPU rounds inputs to int8."""
    return op.with_wide_inputs() if op.format.activations == "int8" else op


def columns_of(op: ops.Linear) -> Columns:
    """Rows in groups are read eight at a time."""
    return Columns(matrix_ends(op.out_features), op.gate, 8 if op.format.group else 1, op.multiplier)


def row_products(op: ops.Linear) -> dict[str, Any]:
    function = Function(f"{'grouped' if op.format.group else 'linear'}.row_products")
    return {"PRODUCTS": function, "EPS": op.norm.eps if op.norm else 0.0}


def needs_rounding(op: ops.Linear) -> bool:
    return bool(op.norm) or op.format.reordered or op.format.activations != "wide"


def rounding(op: ops.Linear) -> dict[str, Any]:
    """The constants of `linear.round_rows`."""
    kind = {"ACTIVATIONS": op.format.activations, "LARGEST": LARGEST.get(op.format.storage)}
    return {"K": op.in_features, "EPS": op.norm.eps if op.norm else 0.0} | kind | whole_row(op.in_features)


def linear(op: ops.Linear, r: Recorder, t: Operands, tiles: Tiles) -> None:
    op = for_gpu(op)
    form, rows, total, columns = op.format, t.x.shape[0], sum(op.out_features), columns_of(op)
    finish = {"bias": t.bias0, "delta": t.delta or r.unread(t.out, "f32"), "has_delta": int(op.delta)}
    finish |= {"residual": t.residual, "out": t.out}
    matrix = {"weight": t.weight0, "scale": t.scale0, **decoding(op, tiles.inline_ptx)}
    few = wide_rows(op, tiles.target)

    def one_row() -> None:
        tile = tiles.linear(op, 1)
        r.launch(
            "linear.matvec", [ceil_div(total, tile["BN"])],
            x=t.x, norm=t.norm, order=t.order, C=columns, **row_products(op), **matrix, **finish, **tile,
        )  # fmt: skip

    def many_rows() -> None:
        x, x_scale = t.x, None
        if needs_rounding(op):
            x = r.scratch(operand_dtype(op, tiles.target), rows, op.in_features)
            x_scale = None if form.activations == "wide" else r.scratch("f32", rows)
            r.launch(
                "linear.round_rows", [rows], ("out", "out_scale"),
                x=t.x, norm=t.norm, input_scale=t.input_scale, order=t.order, out=x, out_scale=x_scale,
                **rounding(op),
            )  # fmt: skip
        arguments = {"x": x, "x_scale": x_scale, "rows": rows, "C": columns, **matrix}
        products = tiles.products(op)
        for above, limit in itertools.pairwise((few, *products)):
            if limit is None and widens(op):
                body = partial(widened_product, arguments, above or 0)
            else:
                body = partial(product, arguments, products[limit], limit)
            r.when(within(rows, above or 0, limit), body)

    def widened_product(arguments: dict[str, Any], above: int) -> None:
        # It takes no memory in a step that has too few rows for it.
        wide = r.scratch(op.dtype, smaller(1, rows // (above + 1)), total, op.in_features)
        grid = [
            ceil_div(op.in_features // form.stored.segments, _WIDENING_TILE["BK"]),
            ceil_div(total, _WIDENING_TILE["BN"]),
        ]
        r.launch("linear.widen_matrix", grid, **matrix, out=wide, N=total, **_WIDENING_TILE)
        plain = replace(op, format=WeightFormat(op.dtype))
        arguments = arguments | decoding(plain, False) | {"weight": wide, "C": columns._replace(alternate=1)}
        arguments |= {"scale": None} if form.group else {"M": matrix["M"]}
        product(arguments | {"SWAP": False}, tiles.linear(plain, None), None)

    def product(arguments: dict[str, Any], tile: Tile, limit: int | None) -> None:
        splits, across = tile["SPLITS"], ceil_div(total, tile["BN"])
        grid = [ceil_div(rows, tile["BM"]), across, splits]
        arguments = {"SWAP": swaps(op, tiles.target, tile)} | arguments | tile
        if splits == 1:
            r.launch("linear.matmul", grid, **arguments, **finish)
            return
        assert limit, "Splitting K needs a bounded number of rows."
        parts = r.scratch("f32", smaller(rows, limit), across * splits * tile["BN"])
        r.launch("linear.matmul", grid, **arguments, out=parts, has_delta=0)
        r.launch(
            "linear.sum_splits", [ceil_div(rows, 8), across],
            parts=parts, rows=rows, **finish, C=columns, BM=8, BN=tile["BN"], SPLITS=splits, WARPS=4,
        )  # fmt: skip

    r.when(2 - rows, one_row)
    if few > 1:
        unrounded = {"x": t.x, "x_scale": None, "rows": rows, "C": columns, **matrix}
        r.when(within(rows, 1, few), partial(product, unrounded, FEW_ROWS, few))
    r.when(rows - few, many_rows)
