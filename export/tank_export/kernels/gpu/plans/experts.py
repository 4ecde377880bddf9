"""The kernels of a mixture of experts: mat-vecs for a few rows, and for more a product for each expert."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from triton import next_power_of_2

from sharktank_like import ops

from ...index import ceil_div, within
from ...low_rank import LowRankOf
from ...recorder import Buffer, Operands, Recorder
from ...stages import Stage, most_tiles, stages
from ..routing import Routing
from ..tiles import Tiles, experts
from . import hopper
from .low_rank import add_low_rank
from .matrices import columns_of, decoding, for_gpu, needs_rounding, rounded_rows, row_products

_BLOCK = 1024


def plan(op: ops.Experts, r: Recorder, t: Operands, tiles: Tiles, low_rank: LowRankOf | None = None) -> None:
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
        return buffers | {"C": columns}

    def adapted(product: Callable[[Stage, Buffer], Buffer], stage: Stage, x: Buffer) -> Buffer:
        out = product(stage, x)
        if low_rank:
            offset, layout = low_rank(stage.names[0])
            sharing, norm = 1 if stage is down else routing.chosen, stage.linear.norm
            add_low_rank(layout, r, t, x, out, routing.chosen, sharing, offset=offset, ids=ids, norm=norm)
        return out

    def mix(product: Callable[[Stage, Buffer], Buffer]) -> None:
        terms = adapted(product, down, hidden_rows(product))
        r.launch(
            "routing.mix", [rows, ceil_div(op.width, _BLOCK)],
            terms=terms, weights=weights, residual=t.residual, out=t.out,
            CHOSEN=routing.chosen, WIDTH=op.width, BLOCK=_BLOCK,
        )  # fmt: skip

    def hidden_rows(product: Callable[[Stage, Buffer], Buffer]) -> Buffer:
        hidden, *up = (adapted(product, stage, t.x) for stage in first)
        if not op.joint:
            r.launch(
                "rows.join", [choices, ceil_div(op.inner, _BLOCK)],
                first=hidden, second=[hidden, *up][-1], out=hidden,
                FIRST=op.inner, SECOND=op.inner, GATE=op.gate, LIMIT=op.limit, SLOPE=op.slope, BLOCK=_BLOCK,
            )  # fmt: skip
        return hidden

    def matvec(stage: Stage, x: Buffer) -> Buffer:
        linear, tile = stage.linear, experts.matvec_tile(tiles, stage.linear)
        given: dict[str, Any] = {"norm": t.norm, "CHOSEN": routing.chosen}
        if stage is down and low_rank:
            # Adapters add to each choice's result, so each is computed as a row of its own and mixed later.
            given = {"CHOSEN": 1}
        elif stage is down:
            given = {"weights": weights, "residual": t.residual, "CHOSEN": routing.chosen}
        out = t.out if "weights" in given else r.scratch(op.dtype, choices, linear.width)
        r.launch(
            "experts.matvec", [ceil_div(sum(linear.out_features), tile["BN"]), out.shape[0]],
            x=x, order=stage.operand(t, "order"), ids=ids, out=out, EXPERTS=routing.experts, **given,
            **stack(stage), **row_products(linear, tiles.inline_ptx), **tile,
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
            linear, sharing = stage.linear, 1 if stage is down else routing.chosen
            choice, norm = experts.product(tiles, linear, height), t.norm if linear.norm else None
            interleave, inputs, few = hopper.interleave(linear, choice), {"x": x}, height <= 16
            if linear.format.reordered:
                given = {"x": x, "norm": norm, "order": stage.operand(t, "order"), "ids": ids}
                inputs, sharing = (
                    rounded_rows(linear, r, tiles, choices, interleave, few, sharing, **given),
                    1,
                )
            elif interleave or needs_rounding(linear):
                inputs = rounded_rows(linear, r, tiles, x.shape[0], interleave, few, x=x, norm=norm)
            out = r.scratch(op.dtype, choices, linear.width)
            arguments = inputs | tables | stack(stage) | {"out": out}
            grid = [count * ceil_div(sum(linear.out_features), choice.tile["BN"])]
            if choice.kernel == "matmul":
                arguments |= decoding(linear, tiles.inline_ptx) | choice.tile
                r.launch("experts.matmul", grid, **arguments, EXPERTS=routing.experts, SHARING=sharing)
            elif choice.kernel == "blocks":
                arguments |= {"rows": rows, "has_delta": 0}
                hopper.launch_blocks(linear, r, tiles, choice, count, routing.experts, sharing, **arguments)
            else:
                arguments |= hopper.constants(linear, choice, routing.experts, sharing)
                r.launch("hopper.products.experts", grid, **arguments, HEIGHTS=experts.heights_within(height))
            return out

        mix(matmul)

    def one_by_one() -> None:
        if low_rank:
            mix(matvec)
        else:
            matvec(down, hidden_rows(matvec))

    few, heights = experts.few_rows(op, tiles), experts.heights(op)
    r.when(few + 1 - rows, one_by_one)
    for above, limit in itertools.pairwise((few, *heights)):
        r.when(within(rows, above or 0, limit), partial(grouped, heights[limit]))
