"""The kernels of a mixture of experts: mat-vecs for a few rows, and for more a product for each expert."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from triton import next_power_of_2

from sharktank_like import ops

from ..index import ceil_div, within
from ..recorder import Buffer, Operands, Recorder
from ..stages import Stage, most_tiles, stages
from .linear_plan import columns_of, decoding, for_gpu, needs_rounding, rounding, row_products
from .routing import Routing
from .tiles import Tiles, experts, operand_dtype

_BLOCK = 1024


def mixture(op: ops.Experts, r: Recorder, t: Operands, tiles: Tiles) -> None:
    routing, rows = op.routing, t.x.shape[0]
    choices, bins = rows * routing.chosen, max(32, next_power_of_2(routing.experts))
    ids, weights = r.scratch("i32", choices), r.scratch("f32", choices)
    r.launch(
        "routing.route", [rows], ("ids", "weights"),
        logits=t.logits, preference=t.preference, factors=t.factors, ids=ids, weights=weights,
        R=Routing(*dataclasses.astuple(routing)), BLOCK=bins, WARPS=1 if routing.groups == 1 else 8,
    )  # fmt: skip
    *first, down = (Stage(for_gpu(stage.linear), stage.names) for stage in stages(op))

    def stack(stage: Stage) -> dict[str, Any]:
        buffers = {kind: stage.operand(t, kind) for kind in ("weight", "scale", "bias")}
        columns = columns_of(stage.linear)._replace(limit=op.limit, slope=op.slope)
        return buffers | decoding(stage.linear, tiles.inline_ptx) | {"C": columns, "EXPERTS": routing.experts}

    def hidden_rows(product: Callable[[Stage, Buffer], Buffer]) -> Buffer:
        hidden, *up = (product(stage, t.x) for stage in first)
        if up:
            r.launch(
                "rows.join", [choices, ceil_div(op.inner, _BLOCK)], first=hidden, second=up[0], out=hidden,
                FIRST=op.inner, SECOND=op.inner, GATE=op.gate, LIMIT=op.limit, SLOPE=op.slope, BLOCK=_BLOCK,
            )  # fmt: skip
        return hidden

    def matvec(stage: Stage, x: Buffer) -> Buffer:
        linear, tile = stage.linear, experts.matvec_tile(tiles, stage.linear)
        out = t.out if stage is down else r.scratch(op.dtype, choices, linear.width)
        r.launch(
            "experts.matvec", [ceil_div(sum(linear.out_features), tile["BN"]), out.shape[0]],
            x=x, order=stage.operand(t, "order"), ids=ids, out=out, CHOSEN=routing.chosen,
            **{"weights": weights, "residual": t.residual} if stage is down else {"norm": t.norm},
            **stack(stage), **row_products(linear), **tile,
        )  # fmt: skip
        return out

    def grouped(height: int) -> None:
        count = most_tiles(routing, rows, height)
        tables = {"members": r.scratch("i32", choices), "tiles": r.scratch("i32", count, 3)}
        r.launch(
            "routing.sort", [routing.experts], tuple(tables),
            ids=ids, **tables, choices=choices, tile_count=count, EXPERTS=routing.experts, BINS=bins,
            BM=height, BLOCK=_BLOCK if height <= 32 else 4 * _BLOCK, WARPS=4 if height <= 32 else 16,
        )  # fmt: skip

        def matmul(stage: Stage, x: Buffer) -> Buffer:
            linear, sharing, x_scale = stage.linear, 1 if stage is down else routing.chosen, None
            if needs_rounding(linear):
                given = {"x": x, "norm": t.norm if linear.norm else None} | rounding(linear)
                source, length = "linear.round_rows", x.shape[0]
                if linear.format.reordered:
                    given |= {"order": stage.operand(t, "order"), "ids": ids, "SHARING": sharing}
                    source, length, sharing = "experts.round_choices", choices, 1
                x = r.scratch(operand_dtype(linear, tiles.target), length, linear.in_features)
                x_scale = None if linear.format.activations == "wide" else r.scratch("f32", length)
                r.launch(source, [length], ("out", "out_scale"), out=x, out_scale=x_scale, **given)
            tile, out = (
                experts.matmul_tile(tiles, linear, height),
                r.scratch(op.dtype, choices, linear.width),
            )
            r.launch(
                "experts.matmul", [count * ceil_div(sum(linear.out_features), tile["BN"])],
                x=x, x_scale=x_scale, out=out, SHARING=sharing, **tables, **stack(stage), **tile,
            )  # fmt: skip
            return out

        r.launch(
            "routing.mix", [rows, ceil_div(op.width, _BLOCK)],
            terms=matmul(down, hidden_rows(matmul)), weights=weights, residual=t.residual, out=t.out,
            CHOSEN=routing.chosen, WIDTH=op.width, BLOCK=_BLOCK,
        )  # fmt: skip

    def few() -> None:
        matvec(down, hidden_rows(matvec))

    heights = experts.heights(op)
    r.when(experts.few_rows(routing) + 1 - rows, few)
    for above, limit in itertools.pairwise((experts.few_rows(routing), *heights)):
        r.when(within(rows, above or 0, limit), partial(grouped, heights[limit]))
