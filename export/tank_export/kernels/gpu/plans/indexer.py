"""The kernels of the indexer: a scan that spreads a few rows over the chip, or else one kernel for all."""

from __future__ import annotations

from triton import next_power_of_2

from sharktank_like import ops
from sharktank_like.formats import LARGEST

from ...index import ceil_div, larger, smaller
from ...indexer import MOST_ROWS, capacity
from ...recorder import Operands, Recorder
from ..indexer import Shape
from ..tiles import Tiles

#: The scan splits the keys until it has about this many programs, each with at least so many keys.
_PROGRAMS, _LEAST_KEYS = 512, 128


def plan(op: ops.Indexer, r: Recorder, t: Operands, tiles: Tiles) -> None:
    rows, keys = t.rows.shape[0], capacity(op, t)
    padded = (max(16, next_power_of_2(size)) for size in (op.heads, op.head_dim))
    shape = Shape(
        op.heads, op.head_dim, op.rope_dim, next(padded), next(padded), op.picked, op.held_dim, op.vector_dim,
        op.cache.layers, op.cache.page_size, op.eps, op.interleaved, LARGEST.get(op.cache.dtype, 0.0),
    )  # fmt: skip
    paged = {"rope": t.rope, "pages": t.pages, "cache": t.cache}
    shared = {"rows": t.rows, "layer": t.layer, "S": shape}
    r.launch(
        "indexer.store", [rows], ("cache",), key=t.key, norm=t.norm, norm_bias=t.norm_bias, **paged, **shared
    )

    held, block = smaller(rows, MOST_ROWS), max(32, 2 * next_power_of_2(op.picked))
    roomy = tiles.target.shared_memory > 96 << 10 and op.cache.dtype != "f32"
    scoring = {"q": t.q, "weights": t.weights, **paged, "STAGES": 3 if roomy else 1}
    shared |= {"ranks": r.scratch("i32", held, keys), "capacity": keys, "BN": 128 if roomy else 32}
    selecting = {
        "short_lists": r.scratch("i32", held, 2, keys),
        "out": t.out,
        "row_count": rows,
        "BLOCK": block,
    }
    writes = ("ranks", "short_lists", "out")

    def few_rows() -> None:
        splits = larger(1, smaller(ceil_div(keys, _LEAST_KEYS), _PROGRAMS // rows))
        r.launch("indexer.scan", [splits, rows], ("ranks",), **scoring, **shared)
        r.launch("indexer.select", [rows], writes, **selecting, **shared, WARPS=min(16, max(1, block // 256)))

    r.when(MOST_ROWS + 1 - rows, few_rows)
    r.when(
        rows - MOST_ROWS,
        lambda: r.launch("indexer.select", [held], writes, **scoring, **selecting, **shared, WARPS=8),
    )
