"""The kernels of a linear, by its format and its number of rows."""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import Any

from sharktank_like import ops
from sharktank_like.formats import Codebook, WeightFormat
from sharktank_like.formats.grouped import CHUNK, ROLES, Run

from ..index import ceil_div, round_up
from ..recorder import Operands, Recorder, padded_matrices
from .sharing import SharedGrid

#: The matrix rows in a workgroup: a multiple of the vector width and of each register tile's height.
COLUMNS = 48
#: One pass over widened weights serves this many rows.
_ROWS_PER_GROUP = 128
#: Codes in groups take fewer rows a pass, since their sums must stay in the first cache.
_GROUPED_ROWS = 64


def norm_constants(norm: ops.Norm | None) -> dict[str, Any]:
    return {"NORM": norm.dtype if norm else None, "EPS": norm.eps if norm else 0.0}


def matrices(op: ops.Linear | ops.LoraDelta) -> dict[str, Any]:
    sizes = dict(zip(("N0", "N1", "N2"), padded_matrices(op.out_features), strict=True))
    return {"K": op.in_features, "DTYPE": op.dtype, **sizes, **norm_constants(op.norm)}


def groups(form: WeightFormat, inputs: int) -> dict[str, Any]:
    """The constants of decoders/grouped.h."""
    stored, absent = form.grouped, Run("none", 1, 0, 0)
    runs, codebook = stored.runs(inputs, form.group), dict[str, Any](CODEBOOK_VECTOR=0)
    if isinstance(stored, Codebook):
        codebook = {"CODEBOOK_VECTOR": stored.vector, "INDEX_HIGH_BITS": stored.high_bits}
        codebook |= {"SIGNED_ENTRIES": stored.signed, "ENTRIES": stored.entries()}
    return {f"{role.upper()}_RUN": runs.get(role, absent)[:3] for role in ROLES} | {
        "BITS": stored.bits, "LOW_BITS": stored.low_bits, "ZERO": stored.zero, "UNIT": stored.unit,
        "HAS_TABLE": bool(stored.table), "TABLE": stored.table or (0,), "LARGEST_CODE": stored.largest_code,
        "TILE_BYTES": stored.tile_bytes(inputs, form.group), "GROUP_SIZE": form.group,
        "BYTE_TABLE": bool(stored.byte_table), "SPAN": stored.span, "SPAN_WORDS": stored.span_words,
        **codebook,
    }  # fmt: skip


def height(form: WeightFormat) -> int:
    """The most rows in a workgroup."""
    return _GROUPED_ROWS if form.group else _ROWS_PER_GROUP


def linear_constants(op: ops.Linear, lanes: int) -> dict[str, Any]:
    """Returns the constants of grouped.c or of linear.c. `ROW_FLOATS` is the size of a prepared row."""
    form, stored = op.format, op.format.stored
    constants = matrices(op) | {
        "SCALE_DTYPE": stored.scale_dtype, "SCALING": form.scaling, "ACTIVATIONS": form.activations,
        "BIAS": op.bias, "GATE": op.gate, "RESIDUAL": op.residual, "OUT_DTYPE": op.out_dtype,
        "MULTIPLIER": float(op.multiplier), "COLUMNS": COLUMNS, "GATHERED": False,
        "ACTIVATION": op.activation,
    }  # fmt: skip
    if form.group:
        floats = op.in_features // CHUNK * (CHUNK if form.activations == "wide" else CHUNK // 4 + 4)
        own = {"REORDERED": form.reordered, "HEIGHT": height(form), "ROW_FLOATS": floats}
        return constants | groups(form, op.in_features) | own
    block, panel = form.block or (1, 1), 2 * lanes
    return constants | {
        "DECODER": PurePosixPath(f"decoders/{stored.decoder}.h"), "PARTS": stored.segments,
        "PLANES": stored.planes, "STORAGE": stored.dtype, "BLOCK_ROWS": block[0], "BLOCK_COLUMNS": block[1],
        "PANELS": height(form) // panel, "MOST_FEW": panel * 3 // 4,
        "ROW_FLOATS": stored.segments * round_up(op.in_features // stored.segments, 4 * lanes),
    }  # fmt: skip


def linear(op: ops.Linear, r: Recorder, t: Operands, lanes: int) -> None:
    rows, panel = t.x.shape[0], 2 * lanes
    shared = linear_constants(op, lanes) | {"rows": rows}
    rounding = {"x": t.x, "norm": t.norm, "input_scale": t.input_scale, "order": t.order} | shared
    product = {
        name: buffer for name, buffer in vars(t).items() if name.startswith(("weight", "scale", "bias"))
    }
    product |= {"delta": t.delta or r.unread(t.out, "f32"), "has_delta": int(op.delta)}
    product |= {"residual": t.residual, "out": t.out} | shared
    slabs = sum(ceil_div(outputs, COLUMNS) for outputs in op.out_features[: 1 if op.gate else None])

    def launch(prepare: str, preparers: Any, multiple: int, multiply: str) -> None:
        prepared = r.scratch("f32", round_up(rows, multiple), shared["ROW_FLOATS"])
        grid = SharedGrid(r, slabs, ceil_div(rows, height(op.format)))
        r.launch(
            prepare, [preparers], ("prepared", "counters"), prepared=prepared, **rounding, **grid.clearing
        )
        grid.launch(multiply, prepared=prepared, **product)

    if op.format.group:
        return launch("grouped.prepare", rows, 1, "grouped.product")
    r.when(shared["MOST_FEW"] + 1 - rows, lambda: launch("linear.prepare", rows, 8, "linear.few_rows"))
    halves = 2 * ceil_div(rows, panel)
    r.when(
        rows - shared["MOST_FEW"], lambda: launch("linear.prepare_panels", halves, panel, "linear.many_rows")
    )
