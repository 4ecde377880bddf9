"""The launch of dense.c."""

from __future__ import annotations

from sharktank_like.ops import DenseAttention

from ..index import ceil_div
from ..recorder import Operands, Recorder


def dense_attention(op: DenseAttention, r: Recorder, t: Operands, lanes: int) -> None:
    batch, queries = t.query.shape[:2]
    by_batch, by_head, by_query = op.mask_axes
    r.launch(
        "dense.attend", [ceil_div(queries, 2 * lanes), op.heads, batch],
        **vars(t), queries=queries, keys=t.key.shape[1], HEADS=op.heads, KV_HEADS=op.kv_heads,
        HEAD_DIM=op.head_dim, VALUE_DIM=op.value_dim, DTYPE=op.dtype, SCALE=op.scale, CAUSAL=op.causal,
        MASK=op.mask, MASK_BATCH=by_batch, MASK_HEADS=by_head, MASK_QUERIES=by_query,
    )  # fmt: skip
