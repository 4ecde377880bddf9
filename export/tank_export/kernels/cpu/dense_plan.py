"""The launches of dense.c."""

from __future__ import annotations

from sharktank_like.ops import DenseAttention, TextAttention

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


def text_attention(op: TextAttention, r: Recorder, t: Operands, lanes: int) -> None:
    texts, longest = t.places.shape
    r.launch(
        "dense.attend_texts", [ceil_div(longest, 2 * lanes), op.heads, texts],
        query=t.qkv, mask=t.bias, places=t.places, out=t.out, longest=longest, HEADS=op.heads,
        KV_HEADS=op.heads, HEAD_DIM=op.head_dim, VALUE_DIM=op.head_dim, DTYPE=op.dtype, CAUSAL=False,
        SCALE=op.head_dim**-0.5, WINDOW=op.window, REACH=op.reach, MASK="f32" if op.reach else None,
        MASK_BATCH=False, MASK_HEADS=True, MASK_QUERIES=True,
    )  # fmt: skip
