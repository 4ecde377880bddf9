"""Flash attention without a cache. `S` is a `Shape`.

Scores are kept in base 2, with the scale folded into the exponent's multiply-add. A mask may hold the most
negative f32, which that would overflow, so masked scores stay in base e.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .numbers import LOG2_E, dot, load_if

#: The best score starts finite, so that a query with nothing to see gives zeros rather than NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    #: These are the two sizes rounded up to a power of two, and to at least 16.
    padded_head: int
    padded_value: int
    scale: float
    causal: bool
    base_e: bool
    mask_batch: bool
    mask_heads: bool
    mask_queries: bool
    #: A query sees only the keys that are at most this far from it. 0 is no limit.
    window: int = 0


@triton.jit
def _fold(
    q, m, best, total, acc, key, value, mask, start, end,
    S: tl.constexpr, BN: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """Folds the keys `start` to `end` into a running softmax. Only at an `EDGE` may a tile be partial."""
    d, e = tl.arange(0, S.padded_head)[None, :], tl.arange(0, S.padded_value)[None, :]
    lane = tl.arange(0, BN)
    key += lane[:, None] * (S.kv_heads * S.head_dim) + d
    value += lane[:, None] * (S.kv_heads * S.value_dim) + e
    for base in range(start, end, BN):
        t, token = base + lane, tl.cast(base, tl.int64) * S.kv_heads
        held = (t < end)[:, None]
        k = load_if(
            key + token * S.head_dim, held & (d < S.head_dim), S.head_dim == S.padded_head and not EDGE
        )
        scores = dot(q, tl.trans(k), None)
        if S.base_e:
            scores *= S.scale
        if mask is not None:
            scores += load_if(mask + t[None, :], t[None, :] < end, not EDGE).to(tl.float32)
        if EDGE:
            visible = t[None, :] < end
            if S.causal:
                visible = visible & (t[None, :] <= m[:, None])
            if S.window:
                visible = visible & (tl.abs(t[None, :] - m[:, None]) <= S.window)
            scores = tl.where(visible, scores, float("-inf"))
        if S.base_e:
            new_best = tl.maximum(best, tl.max(scores, 1))
            weights, fade = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        else:
            new_best = tl.maximum(best, tl.max(scores, 1) * (S.scale * LOG2_E))
            weights, fade = tl.exp2(scores * (S.scale * LOG2_E) - new_best[:, None]), tl.exp2(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        v = load_if(
            value + token * S.value_dim, held & (e < S.value_dim), S.value_dim == S.padded_value and not EDGE
        )
        acc = dot(weights.to(q.dtype), v, acc * fade[:, None])
        best = new_best
    return best, total, acc


@triton.jit
def attend(
    query, key, value, mask, out, stats, queries, keys,
    S: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Attends for `BM` queries of one head. With `SPLITS` it sees some keys only, and `combine` follows."""
    tiles, split = tl.cdiv(queries, BM), tl.program_id(1)
    # Under a causal mask late tiles have the most keys, so they go first.
    first, plane = (tiles - 1 - tl.program_id(0) % tiles) * BM, tl.program_id(0) // tiles
    batch, head = (plane // S.heads).to(tl.int64), plane % S.heads
    m = first + tl.arange(0, BM)
    read = tl.minimum(m, queries - 1)
    vector = (batch * queries + read) * S.heads + head
    d, e = tl.arange(0, S.padded_head)[None, :], tl.arange(0, S.padded_value)[None, :]
    q = load_if(query + vector[:, None] * S.head_dim + d, d < S.head_dim, S.head_dim == S.padded_head)
    first_key = batch * keys * S.kv_heads + head // (S.heads // S.kv_heads)
    key += first_key * S.head_dim
    value += first_key * S.value_dim
    rows = mask
    if mask is not None:
        row = batch if S.mask_batch else batch * 0
        if S.mask_heads:
            row = row * S.heads + head
        if S.mask_queries:
            row = row * queries + read[:, None]
        rows = mask + row * keys

    # Every query of the tile sees the keys before `whole`.
    whole, end = keys, keys
    if S.causal:
        whole, end = tl.minimum(first + 1, keys), tl.minimum(first + BM, keys)
    span = tl.cdiv(end, SPLITS * BN) * BN
    start = split * span
    end = tl.minimum(start + span, end)
    edge = tl.maximum(start, tl.minimum(whole, end) // BN * BN)
    total, acc = tl.zeros((BM,), tl.float32), tl.zeros((BM, S.padded_value), tl.float32)
    best = tl.full((BM,), LOWEST, tl.float32)
    best, total, acc = _fold(q, m, best, total, acc, key, value, rows, start, edge, S, BN, False)
    best, total, acc = _fold(q, m, best, total, acc, key, value, rows, edge, end, S, BN, True)

    partial = vector * SPLITS + split
    result = acc * (1 / tl.maximum(total, 1e-30))[:, None]
    tl.store(out + partial[:, None] * S.value_dim + e, result, (m < queries)[:, None] & (e < S.value_dim))
    if SPLITS > 1:
        tl.store(stats + 2 * partial, best, m < queries)
        tl.store(stats + 2 * partial + 1, total, m < queries)


@triton.jit
def attend_texts(
    qkv, bias, places, out, longest, S: tl.constexpr, REACH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    """Attends for `BM` queries of one head of one text. `S.kv_heads` counts q, k and v together."""
    tiles = tl.cdiv(longest, BM)
    first, plane = tl.program_id(0) % tiles * BM, tl.program_id(0) // tiles
    head, own = plane % S.heads, places + plane // S.heads * longest
    row = tl.load(own)
    length = tl.minimum(tl.load(own + longest - 1) - row + 1, longest)
    if first < length:
        m, d = first + tl.arange(0, BM), tl.arange(0, S.padded_head)[None, :]
        read = tl.minimum(m, length - 1)[:, None]
        query = qkv + (row.to(tl.int64) * S.kv_heads + head) * S.head_dim
        key, value = query + S.heads * S.head_dim, query + 2 * S.heads * S.head_dim
        q = load_if(query + read * (S.kv_heads * S.head_dim) + d, d < S.head_dim, S.head_dim == S.padded_head)
        rows = bias
        if bias is not None:
            rows = bias + (2 * head + 1) * REACH - read
        total, acc = tl.zeros((BM,), tl.float32), tl.zeros((BM, S.padded_head), tl.float32)
        best = tl.full((BM,), LOWEST, tl.float32)
        if S.window:
            edge, end = tl.maximum(first - S.window, 0), tl.minimum(first + BM + S.window, length)
        else:
            edge, end = length // BN * BN, length
            best, total, acc = _fold(q, m, best, total, acc, key, value, rows, 0, edge, S, BN, False)
        best, total, acc = _fold(q, m, best, total, acc, key, value, rows, edge, end, S, BN, True)
        vector = (row.to(tl.int64) + m[:, None]) * S.heads + head
        result = acc * (1 / tl.maximum(total, 1e-30))[:, None]
        tl.store(out + vector * S.head_dim + d, result, (m < length)[:, None] & (d < S.head_dim))


@triton.jit
def combine(partials, stats, out, vectors, S: tl.constexpr, BM: tl.constexpr, SPLITS: tl.constexpr):
    """Merges the splits of `BM` output vectors. `stats` has each split's best score and softmax sum."""
    vector, e = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, S.padded_value)[None, :]
    partial = tl.minimum(vector, vectors - 1) * SPLITS
    best = tl.load(stats + 2 * partial)
    for split in tl.static_range(1, SPLITS):
        best = tl.maximum(best, tl.load(stats + 2 * (partial + split)))
    total, acc = tl.zeros((BM, 1), tl.float32), tl.zeros((BM, S.padded_value), tl.float32)
    for split in tl.static_range(SPLITS):
        below = tl.load(stats + 2 * (partial + split)) - best
        weight = (tl.exp(below) if S.base_e else tl.exp2(below)) * tl.load(stats + 2 * (partial + split) + 1)
        total += weight
        acc += weight * tl.load(partials + (partial + split) * S.value_dim + e, e < S.value_dim, 0.0).to(
            tl.float32
        )
    result = acc / tl.maximum(total, 1e-30)
    tl.store(out + vector * S.value_dim + e, result, (vector < vectors) & (e < S.value_dim))
