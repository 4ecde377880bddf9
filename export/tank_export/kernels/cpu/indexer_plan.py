"""The kernels of the indexer: a scan that spreads a few rows over the cores, and the selection."""

from __future__ import annotations

from sharktank_like import ops

from ..index import ceil_div, smaller
from ..indexer import MOST_ROWS, capacity
from ..recorder import Operands, Recorder

#: The scan splits the keys until it has this many workgroups, each with at least so many keys.
_GROUPS, _LEAST_KEYS = 64, 512


def indexer(op: ops.Indexer, r: Recorder, t: Operands, lanes: int) -> None:
    rows, keys = t.rows.shape[0], capacity(op, t)
    groups, splits = smaller(rows, MOST_ROWS), smaller(_GROUPS // rows, ceil_div(keys, _LEAST_KEYS))
    given = {name: value for name, value in vars(t).items() if name != "decode_rows"} | {
        "ranks": r.scratch("i32", groups, keys), "capacity": keys, "splits": splits, "row_count": rows,
        "groups": groups, "HEADS": op.heads, "HEAD_DIM": op.head_dim, "ROPE_DIM": op.rope_dim,
        "PICKED": op.picked, "HELD_DIM": op.held_dim, "VECTOR_DIM": op.vector_dim, "DTYPE": op.dtype,
        "KV_DTYPE": op.cache.dtype, "LAYERS": op.cache.layers, "PAGE_SIZE": op.cache.page_size, "EPS": op.eps,
        "NORM": op.norm_dtypes[0], "NORM_BIAS": op.norm_dtypes[1], "INTERLEAVED": op.interleaved,
    }  # fmt: skip
    r.launch("indexer.store_keys", [rows], ("cache",), **given)
    r.when(splits, lambda: r.launch("indexer.scan", [splits, rows], ("ranks",), **given))
    r.launch("indexer.select_keys", [groups], ("ranks", "out"), **given)
