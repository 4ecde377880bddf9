"""The indexer of sparse attention: it scores all of a row's keys, and then selects the best.

A score is kept as a *rank*, an integer that orders as the score does.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .latent_attention import held_vector, operand, rotated
from .numbers import dot, narrow, widen
from .rows import FIRST_PAGE, POSITION, ROW_FIELDS

LOWEST = tl.constexpr(-(2**31))


class Shape(NamedTuple):
    heads: int
    head_dim: int
    rope_dim: int
    #: `heads` and `head_dim` rounded up to a power of two, and to at least 16.
    padded_heads: int
    padded_dim: int
    picked: int
    held_dim: int
    vector_dim: int
    layers: int
    page_size: int
    eps: float
    interleaved: bool
    #: The largest magnitude that the cache holds, or 0 if that needs no clamp.
    largest: float


@triton.jit
def _normed(key, norm, norm_bias, d, mean, factor):
    value = (tl.load(key + d).to(tl.float32) - mean) * factor
    return value * tl.load(norm + d).to(tl.float32) + tl.load(norm_bias + d).to(tl.float32)


@triton.jit
def store(key, norm, norm_bias, rope, rows, pages, cache, layer, S: tl.constexpr):
    row, d = tl.program_id(0), tl.arange(0, S.padded_dim)
    HALF: tl.constexpr = S.rope_dim // 2
    position, inside, pair = tl.load(rows + row * ROW_FIELDS + POSITION), d < S.head_dim, d % HALF
    if position >= 0:
        own, table = key + row * S.head_dim, rope + row * S.rope_dim
        values = tl.load(own + d, inside, 0.0).to(tl.float32)
        mean = tl.sum(values) / S.head_dim
        centred = tl.where(inside, values - mean, 0.0)
        factor = tl.rsqrt(tl.sum(centred * centred) / S.head_dim + S.eps)
        low = _normed(own, norm, norm_bias, 2 * pair if S.interleaved else pair, mean, factor)
        high = _normed(own, norm, norm_bias, 2 * pair + 1 if S.interleaved else HALF + pair, mean, factor)
        rest = _normed(own, norm, norm_bias, tl.minimum(d, S.head_dim - 1), mean, factor)
        cos, sin = tl.load(table + pair), tl.load(table + HALF + pair)
        values = tl.where(
            d < HALF, low * cos - high * sin, tl.where(d < 2 * HALF, high * cos + low * sin, rest)
        )
        page = tl.load(pages + tl.load(rows + row * ROW_FIELDS + FIRST_PAGE) + position // S.page_size)
        held = held_vector(cache, page, position, layer, S) + S.held_dim
        tl.store(held + d, narrow(values, cache.dtype.element_ty, S.largest), inside)


@triton.jit
def _length(rows, row, capacity):
    return tl.minimum(tl.load(rows + row * ROW_FIELDS + POSITION) + 1, capacity)


@triton.jit
def _score(
    q, weights, rope, rows, pages, cache, ranks, layer, row, start, end, S: tl.constexpr, BN: tl.constexpr
):
    """Writes the ranks of one row's keys from `start` to `end`."""
    head, d = tl.arange(0, S.padded_heads), tl.arange(0, S.padded_dim)[None, :]
    own = q + (row.to(tl.int64) * S.heads + tl.minimum(head, S.heads - 1))[:, None] * S.head_dim
    rest = tl.load(own + d, (d >= S.rope_dim) & (d < S.head_dim), 0.0).to(tl.float32)
    queries = (rotated(own, rope + row * S.rope_dim, d, S) + rest).to(q.dtype.element_ty)
    queries = tl.trans(operand(queries.to(tl.float32), cache, S))
    shares = tl.load(weights + row * S.heads + head, head < S.heads, 0.0)[None, :]
    listed = pages + tl.load(rows + row * ROW_FIELDS + FIRST_PAGE)
    for base in range(start, end, BN):
        t = base + tl.arange(0, BN)
        held = held_vector(cache, tl.load(listed + t // S.page_size, t < end, 0), t, layer, S)[:, None]
        keys = widen(tl.load(held + S.held_dim + d, (t < end)[:, None] & (d < S.head_dim), 0.0))
        bits = tl.sum(tl.maximum(dot(keys, queries, None), 0.0) * shares, 1).to(tl.int32, bitcast=True)
        # Both zeros get one rank, and none is `LOWEST`.
        tl.store(ranks + t, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), t < end)


@triton.jit
def scan(q, weights, rope, rows, pages, cache, ranks, layer, capacity, S: tl.constexpr, BN: tl.constexpr):
    """Scores one split of one row's keys."""
    split, row = tl.program_id(0), tl.program_id(1)
    length = _length(rows, row, capacity)
    span = tl.cdiv(length, tl.num_programs(0) * BN) * BN
    if (length > S.picked) & (split * span < length):
        own, end = ranks + row.to(tl.int64) * capacity, tl.minimum((split + 1) * span, length)
        _score(q, weights, rope, rows, pages, cache, own, layer, row, split * span, end, S, BN)


@triton.jit
def _bar(first, ranks, count, PICKED: tl.constexpr):
    """Returns a bar that leaves out none of the `PICKED` best ranks, and that at most as many exceed.

    `first` holds the first ranks. Any more, up to `count`, are read from `ranks`.
    """
    BLOCK: tl.constexpr = first.shape[0]
    bar, bit, reached = tl.cast(LOWEST, tl.int32), tl.cast(31, tl.int32), tl.cast(-1, tl.int32)
    while (bit >= 0) & (reached != PICKED):
        trial = bar ^ (1 << bit)
        counts = (first >= trial).to(tl.int32)
        for base in range(BLOCK, count, BLOCK):
            t = base + tl.arange(0, BLOCK)
            counts += (tl.load(ranks + t, t < count, LOWEST) >= trial).to(tl.int32)
        reached = tl.sum(counts)
        bar, bit = tl.where(reached >= PICKED, trial, bar), bit - 1
    return bar


@triton.jit
def _keep(ranks, positions, count, bar, most_ties, out_ranks, out, BLOCK: tl.constexpr):
    """Packs those above the bar, and the first `most_ties` on it, in their order. Returns how many."""
    above, ties = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for base in range(0, count, BLOCK):
        t = base + tl.arange(0, BLOCK)
        rank = tl.load(ranks + t, t < count, LOWEST)
        # One sum counts both kinds, in the two halves of a word.
        marks = tl.where(rank > bar, 1, tl.where((rank == bar) & (t < count), 1 << 16, 0))
        before, total = tl.cumsum(marks) - marks, tl.sum(marks)
        tie = ties + (before >> 16)
        place = above + (before & 0xFFFF) + tl.minimum(tie, most_ties)
        kept = (marks == 1) | ((marks > 1) & (tie < most_ties))
        tl.store(out + place, t if positions is None else tl.load(positions + t, kept, 0), kept)
        if out_ranks is not None:
            tl.store(out_ranks + place, rank, kept)
        above, ties = above + (total & 0xFFFF), ties + (total >> 16)
    return above + tl.minimum(ties, most_ties)


@triton.jit
def _select(ranks, short_ranks, short_positions, length, out, PICKED: tl.constexpr, BLOCK: tl.constexpr):
    """A search over all ranks would read them up to 32 times, so it runs on a short list.

    The best of every `BLOCK`th rank gives `BLOCK` real ranks, and their bar is close below the true one.
    """
    i, best = tl.arange(0, BLOCK), tl.full((BLOCK,), LOWEST, tl.int32)
    for base in tl.range(0, length, BLOCK, loop_unroll_factor=4):
        best = tl.maximum(best, tl.load(ranks + base + i, base + i < length, LOWEST))
    count = _keep(
        ranks, None, length, _bar(best, ranks, 0, PICKED), PICKED, short_ranks, short_positions, BLOCK
    )
    tl.debug_barrier()
    bar = _bar(tl.load(short_ranks + i, i < count, LOWEST), short_ranks, count, PICKED)
    above = tl.zeros((BLOCK,), tl.int32)
    for base in range(0, count, BLOCK):
        above += (tl.load(short_ranks + base + i, base + i < count, LOWEST) > bar).to(tl.int32)
    _keep(short_ranks, short_positions, count, bar, -tl.sum(above) + PICKED, None, out, BLOCK)


@triton.jit
def select(
    q, weights, rope, rows, pages, cache, ranks, short_lists, out, layer, capacity, row_count,
    S: tl.constexpr, BN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Selects for one row after another. Given `q`, it also scores them, and so needs no `scan` before it."""
    offset, i = tl.program_id(0).to(tl.int64) * capacity, tl.arange(0, BLOCK)
    own, short = ranks + offset, short_lists + 2 * offset
    for row in range(tl.program_id(0), row_count, tl.num_programs(0)):
        length, picks = _length(rows, row, capacity), out + tl.cast(row, tl.int64) * S.picked
        if length <= S.picked:
            tl.store(picks + i, tl.where(i < length, i, -1), i < S.picked)
        else:
            if q is not None:
                _score(
                    q, weights, rope, rows, pages, cache, own, layer, tl.cast(row, tl.int32), 0, length, S, BN
                )
                tl.debug_barrier()
            _select(own, short, short + capacity, length, picks, S.picked, BLOCK)
            tl.debug_barrier()
