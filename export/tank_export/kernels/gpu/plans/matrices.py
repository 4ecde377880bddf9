"""What the plans of linears and experts share: how kernels read a matrix, and how its input is rounded."""

from __future__ import annotations

import importlib
import itertools
import struct
from typing import Any

from triton import next_power_of_2

from sharktank_like import ops
from sharktank_like.formats import LARGEST, Codebook, WeightFormat
from sharktank_like.formats.grouped import ROLES
from tank_runtime.errors import CompileError

from ...index import Size
from ...recorder import Buffer, Function, Recorder, padded_matrices
from ..decoders.grouped import Groups
from ..linear import Columns, Decoding, Matrix
from ..numbers import READ_ONCE
from ..tiles import Tiles, operand_dtype

#: One of the orders of `hopper/low_bit.py`, or None for the inputs' own.
Interleave = tuple[int, int, int] | None


def matrix_ends(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(padded_matrices(sizes)))


def whole_row(width: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"BLOCK": block, "WARPS": min(16, max(1, block // 1024))}


def groups(form: WeightFormat, inputs: int, ptx: bool, read_once: bool = False) -> Groups:
    stored = form.grouped
    runs = {role: run[:3] for role, run in stored.runs(inputs, form.group).items()}
    groups = Groups(
        stored.bits, stored.low_bits, stored.zero, stored.unit,
        struct.unpack("<4i", stored.byte_table) if stored.byte_table else None, stored.largest_code,
        stored.tile_bytes(inputs, form.group), form.group, ptx=ptx,
        eviction=READ_ONCE.value if read_once else "",
        **{role: runs.get(role) for role in ROLES},  # type: ignore[arg-type]
    )  # fmt: skip
    if isinstance(stored, Codebook):
        layout = stored.span_words, stored.vector, stored.high_bits, stored.signed
        return groups._replace(storage=stored.name, codebook=layout)
    return groups._replace(storage=stored.name) if stored.table and not stored.byte_table else groups


def decoding(op: ops.Linear, ptx: bool, read_once: bool = False) -> dict[str, Any]:
    form, stored = op.format, op.format.stored
    if form.block and form.block[1] % 32:
        raise CompileError(
            f"On a GPU, a block of scales must span a multiple of 32 columns, not {form.block[1]}."
        )
    file = importlib.import_module(f"..decoders.{stored.decoder}", __package__)
    load, factor = ("load_ptx", file.PTX_FACTOR) if ptx and hasattr(file, "load_ptx") else ("load", 1.0)
    return {
        "LOAD": Function(f"decoders.{stored.decoder}.{load}"),
        "D": groups(form, op.in_features, ptx, read_once)
        if form.group
        else Decoding(stored.planes, stored.segments, factor, ptx),
        "M": Matrix(op.in_features, form.scaling, *form.block or (0, 0)),
    }


def for_gpu(op: ops.Linear) -> ops.Linear:
    """Only a CPU rounds inputs to int8."""
    return op.with_wide_inputs() if op.format.activations == "int8" else op


def columns_of(op: ops.Linear) -> Columns:
    """Rows in groups are read eight at a time."""
    ends, alternate = matrix_ends(op.out_features), 8 if op.format.group else 1
    return Columns(ends, op.gate, alternate, op.multiplier, activation=op.activation)


def row_products(op: ops.Linear, ptx: bool) -> dict[str, Any]:
    """The constants of a mat-vec."""
    function = Function(f"{'grouped' if op.format.group else 'linear'}.row_products")
    return decoding(op, ptx, read_once=True) | {"PRODUCTS": function, "EPS": op.norm.eps if op.norm else 0.0}


def needs_rounding(op: ops.Linear) -> bool:
    return bool(op.norm) or op.format.reordered or op.format.activations != "wide"


def rounded_rows(
    op: ops.Linear, r: Recorder, tiles: Tiles, rows: Size, interleave: Interleave, few: bool,
    sharing: int = 1, **given: Buffer | None,
) -> dict[str, Buffer]:  # fmt: skip
    """Gives `x` as the tensor cores take it, and `x_scale` if it is fp8. `given` are the inputs."""
    width = -(-op.in_features // 128) * 128 if interleave else op.in_features
    rounded = {"x": r.scratch(operand_dtype(op, tiles.target), rows, width)}
    if op.format.activations != "wide":
        rounded["x_scale"] = r.scratch("f32", rows)
    sizes = whole_row(width)
    # With few rows the time is one program's latency, which more warps shorten. With many it is bandwidth,
    # and small programs keep more of their loads in flight.
    if tiles.target.wave_size == 32:
        warps = sizes["WARPS"]
        sizes["WARPS"] = min(16, 4 * warps) if few else min(warps, max(4, sizes["BLOCK"] // 4096))
    r.launch(
        "linear.round_rows", [rows], ("out", "out_scale"),
        **given, out=rounded["x"], out_scale=rounded.get("x_scale"),
        K=op.in_features, EPS=op.norm.eps if op.norm else 0.0, ACTIVATIONS=op.format.activations,
        LARGEST=LARGEST.get(op.format.storage), SATURATES=tiles.target.warpgroups, SHARING=sharing,
        INTERLEAVE=interleave, **sizes,
    )  # fmt: skip
    return rounded
