"""The tiles worth timing for each op, and the work to time them on."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from sharktank_like import ops
from sharktank_like.tensors import DTYPES

from ..kernels.gpu.tiles import (
    ROW_LIMITS,
    Tile,
    Tiles,
    attention_key,
    has_ladder,
    hopper,
    linear_key,
    operand_dtype,
    widens,
)
from ..targets import Target

PREFILL_ROWS = 2048
#: Sequences, the tokens cached for each, and their new rows. A kernel's time is summed over its workloads.
ATTENTION_WORK = {
    "decode": [(1, 1024, 1)],
    "batch": [(64, 1024, 1), (1, 32768, 1)],
    "prefill": [(1, 0, PREFILL_ROWS)],
}


@dataclasses.dataclass
class Problem:
    key: str
    op: ops.Op
    workloads: Sequence[tuple[int, ...]]
    #: The first is what a build would use now.
    candidates: list[Tile]


def grid(**axes: list[int]) -> list[Tile]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def grouped_candidates(op: ops.Linear, limit: int | None) -> list[Tile]:
    if limit == 1:
        tiles = grid(BN=[8, 16, 32, 64], BK=[512, 1024, 2048, 4096], WARPS=[4, 8, 16], UNROLL=[1, 2, 4])
        return [
            tile
            for tile in tiles
            if tile["BN"] * tile["BK"] // (1024 * tile["WARPS"]) in (4, 8)  # The rows that a thread has.
            and op.in_features % (tile["BK"] * tile["UNROLL"]) == 0
            and tile["BN"] >= (16 if op.gate else 8)
        ]
    splits = [1, 2] if sum(op.out_features) > 8192 else [1, 2, 4] if limit == 256 else [2, 4, 8]
    heights, depths = ([limit], [128, 256]) if limit and limit < 256 else ([128, 256], [64])
    tiles = grid(BM=heights, BN=[64, 128], BK=depths, STAGES=[3, 5], SPLITS=splits)
    return [tile | {"WARPS": tile["BN"] // 16} for tile in tiles]


def linear_candidates(op: ops.Linear, target: Target, limit: int | None) -> list[Tile]:
    stored, total = op.format.stored, sum(op.out_features)
    if op.format.group:
        return grouped_candidates(op, limit)
    if limit == 1:
        tiles = grid(BN=[2, 4, 8, 16], WARPS=[1, 2, 4, 8], UNROLL=[1, 2, 3, 4])
        tiles = [tile | {"BK": 8 * tile["WARPS"] * target.wave_size} for tile in tiles]
        span = op.in_features // op.format.stored.segments
        return [tile for tile in tiles if -(-span // tile["BK"]) % tile["UNROLL"] == 0 and tile["BK"] <= span]
    scale = stored.segments if stored.segments > 1 else DTYPES[operand_dtype(op, target)].itemsize
    if limit is None:
        shapes = [(128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8)]
        rest = grid(BK=[128 // scale], STAGES=[3, 4], SPLITS=[1])
    else:
        shapes = {
            16: [(16, 32, 2), (16, 64, 4), (64, 32, 4), (64, 64, 4)],
            64: [(64, 32, 4), (64, 64, 4), (64, 128, 4)],
            256: [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 8), (256, 128, 8)],
        }[limit]
        depths = [{"BK": 128 // scale, "STAGES": 4 if limit == 256 else 6}, {"BK": 256 // scale, "STAGES": 4}]
        rest = [depth | {"SPLITS": s} for depth in depths for s in ([1, 2, 4] if total <= 8192 else [1])]
    return [{"BM": m, "BN": n, "WARPS": warps} | more for m, n, warps in shapes for more in rest]


def problems(used: Iterable[ops.Op], tiles: Tiles) -> Iterator[Problem]:
    target = tiles.target
    for op in used:
        if isinstance(op, ops.Linear) and not op.delta and op.dtype != "f32":
            bounded = op.out_dtype == "f32" or widens(op) or hopper.takes_pairs(op, target)
            by_rule = has_ladder(op, target) or hopper.takes_codes(op, target)
            for limit in ROW_LIMITS[: 1 if by_rule else -1 if bounded else None]:
                candidates = [tiles.linear(op, limit), *linear_candidates(op, target, limit)]
                yield Problem(linear_key(op, target, limit), op, [(limit or PREFILL_ROWS,)], candidates)
        elif isinstance(op, ops.Attention) and op.writes_cache and op.dtype != "f32":
            op = dataclasses.replace(op, cache=dataclasses.replace(op.cache, layers=1, parts=1))
            flash = grid(BM=[64, 128], BN=[32, 64, 128], WARPS=[4, 8], STAGES=[2, 3, 5])
            for kernel, candidates in {
                "decode": grid(BN=[32, 64, 128], WARPS=[2, 4, 8], STAGES=[1, 3], PROGRAMS=[128, 256, 512]),
                "batch": grid(BN=[32, 64, 128], WARPS=[1, 2, 4], STAGES=[2, 3, 5], PROGRAMS=[512, 1024]),
                "prefill": [tile for tile in flash if tile["BM"] >= 16 * tile["WARPS"]],
            }.items():
                takes = hopper.attention_tile if kernel == "prefill" else hopper.takes_single_rows
                if takes(op, target):
                    continue
                candidates = [tiles.attention(op, kernel), *candidates]
                yield Problem(attention_key(op, kernel), op, ATTENTION_WORK[kernel], candidates)
