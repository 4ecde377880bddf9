"""The kernels of a mixture of experts. Between routing and mixing, rows are in the order of their experts."""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import Any

from sharktank_like import ops

from ..index import ceil_div
from ..low_rank import LowRankOf
from ..recorder import Buffer, Operands, Recorder
from ..stages import Stage, most_tiles, stages
from .linear_plan import COLUMNS, height, linear_constants, norm_constants
from .low_rank_plan import low_rank_arguments
from .sharing import SharedGrid


def experts(op: ops.Experts, r: Recorder, t: Operands, lanes: int, low_rank: LowRankOf | None = None) -> None:
    routing, rows, tallest = op.routing, t.x.shape[0], min(map(height, op.formats))
    choices, count = rows * routing.chosen, most_tiles(routing, rows, tallest)
    chosen = {"weights": r.scratch("f32", choices), "places": r.scratch("i32", choices)}
    tables = {"members": r.scratch("i32", choices), "tiles": r.scratch("i32", count, 3)}
    r.launch(
        "routing.route", [1], (*chosen, *tables),
        logits=t.logits, preference=t.preference, **chosen, **tables, rows=rows, tile_count=count,
        EXPERTS=routing.experts, CHOSEN=routing.chosen, SCORING=routing.scoring, HEIGHT=tallest,
        GROUPS=routing.groups, CHOSEN_GROUPS=routing.chosen_groups, SCALE=float(routing.scale),
        NORMALIZED=routing.normalized, PREFERENCE=op.preference, factors=t.factors, FACTORS=op.factors,
    )  # fmt: skip
    clamping = {"GATE_LIMIT": float(op.limit), "GATE_SLOPE": float(op.slope)} if op.limit else {}

    def product(stage: Stage, x: Buffer) -> Buffer:
        linear, form = stage.linear, stage.linear.format
        shape, spare = (linear.width, linear.in_features), 0 if form.group else 2 * lanes
        shared: dict[str, Any] = linear_constants(linear, lanes) | clamping | tables
        shared |= {
            "LINEAR": PurePosixPath("grouped.c" if form.group else "linear.c"), "SPARE_ROWS": spare,
            "GATHERED": x is t.x, "WEIGHT_BYTES": form.codes_type(*shape).nbytes,
            "SCALE_BYTES": form.scale_type(*shape).nbytes if form.scaling != "none" else 0,
            "prepared": r.scratch("f32", choices + count * spare, shared["ROW_FLOATS"]),
        }  # fmt: skip
        given = {"x": x, "norm": t.norm if linear.norm else None, "order": stage.operand(t, "order")}
        grid = SharedGrid(r, ceil_div(linear.width, COLUMNS), count)
        r.launch(
            "experts.prepare_tile", [1, count], ("prepared", "counters"), **given, **shared, **grid.clearing
        )
        kinds, out = ("weight", "scale", "bias"), r.scratch(op.dtype, choices, linear.width)
        stacks = {f"{kind}{i}": stage.operand(t, kind, i) for i in range(len(stage.names)) for kind in kinds}
        grid.launch("experts.multiply_tile", **stacks, out=out, **shared)
        if low_rank:
            offset, layout = low_rank(stage.names[0])
            r.launch(
                "low_rank.by_expert", [count], **low_rank_arguments(layout, t, x, out, offset), **tables,
                norm=given["norm"], **norm_constants(linear.norm), GATHERED=x is t.x,
                X_STRIDE=layout.inputs, OUT_STRIDE=layout.outputs,
            )  # fmt: skip
        return out

    *first, down = stages(op)
    hidden, *up = (product(stage, t.x) for stage in first)
    if not op.joint:
        sizes = {"FIRST": op.inner, "SECOND": op.inner, "DTYPE": op.dtype, "GATE": op.gate}
        r.launch(
            "rows.join", [choices], first=hidden, second=[hidden, *up][-1], out=hidden, **sizes, **clamping
        )
    r.launch(
        "routing.mix", [rows], terms=product(down, hidden), residual=t.residual, **chosen, out=t.out,
        CHOSEN=routing.chosen, WIDTH=op.width, DTYPE=op.dtype,
    )  # fmt: skip
