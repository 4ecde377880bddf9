"""A gated delta net: its convolution, the recurrence for single rows and in chunks, and its gated norm.

`mixed` has each row's q, k and v after the convolution, and `raw` its result before the norm.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .numbers import gated
from .rows import EXTENT, FIRST_PAGE, POSITION, ROW_FIELDS, layer_slot


class Shape(NamedTuple):
    """The fields of `ops.DeltaNet`, which kernels take as `S`."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    layers: int
    page_size: int
    tiled: bool
    channels: int
    width: int
    eps: float


@triton.jit
def _state(cache, pages, position, layer, S: tl.constexpr):
    """Points to the state in the page that has `position`."""
    page = tl.load(pages + tl.maximum(position, 0) // S.page_size).to(tl.int64)
    return cache + layer_slot(page, layer, S.layers) * (S.width * S.key_dim + S.taps * S.channels)


@triton.jit
def _input(cache, pages, position, layer, S: tl.constexpr):
    slot = tl.maximum(position, 0) % S.taps
    return _state(cache, pages, position, layer, S) + (slot * S.channels + S.width * S.key_dim)


@triton.jit
def _place(rows, row):
    return tl.load(rows + row * ROW_FIELDS + POSITION), tl.load(rows + row * ROW_FIELDS + FIRST_PAGE)


@triton.jit
def _has(rows, row, offset, end):
    """Whether the rows before `end` also have the position that is `offset` from that of `row`."""
    position, first_page = _place(rows, row)
    other, other_page = _place(rows, tl.minimum(tl.maximum(row + offset, 0), end - 1))
    inside = (row + offset >= 0) & (row + offset < end) & (other >= 0)
    return inside & (other == position + offset) & (other_page == first_page)


@triton.jit
def convolve(
    qkvz, conv, rows, pages, cache, mixed, layer, row_count,
    S: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Convolves `HEADS` heads of one row. Those of q and k come first."""
    row, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    position, first_page = _place(rows, row)
    keyed, d = head < 2 * S.key_heads, tl.arange(0, BLOCK)[None, :]
    c = d + tl.where(keyed, head * S.key_dim, (head - 2 * S.key_heads) * S.value_dim + (S.channels - S.width))
    real, total = (
        (d < tl.where(keyed, S.key_dim, S.value_dim)) & (c < S.channels),
        tl.zeros(c.shape, tl.float32),
    )
    for age in tl.static_range(S.taps):
        fresh, seen = _has(rows, row, -age, row_count), real & (position >= age)
        x = tl.load(qkvz + (row - age).to(tl.int64) * (S.channels + S.width) + c, seen & fresh, 0.0).to(
            tl.float32
        )
        x += tl.load(
            _input(cache, pages + first_page, position - age, layer, S) + c, seen & (fresh == 0), 0.0
        )
        total += x * tl.load(conv + c * S.taps + (S.taps - 1 - age), real, 0.0).to(tl.float32)
    total /= 1 + tl.exp(-total)
    factor = tl.rsqrt((tl.sum(total * total, 1)[:, None] + 1e-6) * tl.where(head < S.key_heads, S.key_dim, 1))
    tl.store(mixed + row.to(tl.int64) * S.channels + c, tl.where(keyed, total * factor, total), real)


@triton.jit
def _rates(ba, decay, step_bias, row, head, S: tl.constexpr):
    """The logarithm of what the state fades by, and beta."""
    b = tl.load(ba + row * (2 * S.value_heads) + head).to(tl.float32)
    a = tl.load(ba + (2 * row + 1) * S.value_heads + head).to(tl.float32) + tl.load(step_bias + head).to(
        tl.float32
    )
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    return tl.load(decay + head).to(tl.float32) * softplus, 1 / (1 + tl.exp(-b))


@triton.jit
def _columns(S: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr):
    """A program has `BV` columns of one head's state: their places in q, in v and in the state, and masks."""
    head, i, j = tl.program_id(0), tl.arange(0, BK), tl.program_id(1) * BV + tl.arange(0, BV)
    key_head = head % S.key_heads if S.tiled else head // (S.value_heads // S.key_heads)
    held = (head * S.key_dim + i[:, None]) * S.value_dim + j[None, :]
    return key_head * S.key_dim + i, head * S.value_dim + j, held, i < S.key_dim, j < S.value_dim


@triton.jit
def step(
    mixed, ba, decay, step_bias, rows, pages, cache, raw, layer,
    S: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(2)
    position, first_page = _place(rows, row)
    if position >= 0:
        keys, values, held, real_keys, real_values = _columns(S, BK, BV)
        own, real = mixed + row * S.channels, real_keys[:, None] & real_values[None, :]
        state = tl.load(
            _state(cache, pages + first_page, position - 1, layer, S) + held, real & (position > 0), 0.0
        )
        q, k = (
            tl.load(own + keys, real_keys, 0.0),
            tl.load(own + keys + S.key_heads * S.key_dim, real_keys, 0.0),
        )
        v = tl.load(own + values + (S.channels - S.width), real_values, 0.0)
        fading, beta = _rates(ba, decay, step_bias, row, tl.program_id(0), S)
        state *= tl.exp(fading)
        state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
        tl.store(_state(cache, pages + first_page, position, layer, S) + held, state, real)
        tl.store(raw + row * S.width + values, tl.sum(state * q[:, None], 0), real_values)


@triton.jit
def _dot(a, b, EXACT: tl.constexpr):
    return tl.dot(a, b, input_precision="ieee") if EXACT else tl.dot(a, b)


@triton.jit
def _inverse(lower, EXACT: tl.constexpr):
    """Inverts one plus a strictly lower triangle, from diagonal blocks that double in size."""
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    result = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    for level in tl.static_range(1, 8):
        if (1 << level) < lower.shape[0]:
            result -= _dot(_dot(result, tl.where((i ^ j) >> level == 1, lower, 0.0), EXACT), result, EXACT)
    return result


@triton.jit
def chunks(
    mixed, ba, decay, step_bias, rows, pages, cache, raw, layer, first_row, row_count,
    S: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    """Goes through the rows up to `BM` at a time. A chunk has one page of one sequence, or only proposals.

    What each token adds to the state depends on what those before it added, which is a triangular system.
    """
    keys, values, held, real_keys, real_values = _columns(S, BK, BV)
    m, real, cursor = tl.arange(0, BM), real_keys[:, None] & real_values[None, :], first_row
    state = tl.zeros((BK, BV), tl.float32)
    while cursor < row_count:
        position, first_page = _place(rows, cursor)
        within = _has(rows, cursor, m, row_count) & (position % S.page_size + m < S.page_size)
        known = tl.load(rows + cursor * ROW_FIELDS + EXTENT)
        count = tl.min(tl.where((within & (position + m != known)) | (m == 0), BM, m))
        if position >= 0:
            if (cursor == first_row) | (_has(rows, cursor, -1, row_count) == 0):
                state = tl.load(
                    _state(cache, pages + first_page, position - 1, layer, S) + held,
                    real & (position > 0),
                    0.0,
                )
            live, row = m < count, (cursor + tl.minimum(m, count - 1)).to(tl.int64)
            own = mixed + row[:, None] * S.channels
            q = tl.load(own + keys[None, :], real_keys[None, :], 0.0)
            k = tl.load(own + keys[None, :] + S.key_heads * S.key_dim, real_keys[None, :], 0.0)
            v = tl.load(own + values[None, :] + (S.channels - S.width), real_values[None, :], 0.0)
            fading, beta = _rates(ba, decay, step_bias, row, tl.program_id(0), S)
            fading, beta = tl.where(live, fading, 0.0), tl.where(live, beta, 0.0)[:, None]
            faded, whole = tl.cumsum(fading, 0), tl.sum(fading)
            between = tl.exp(
                tl.where(m[:, None] >= m[None, :], faded[:, None] - faded[None, :], float("-inf"))
            )
            lower = tl.where(m[:, None] > m[None, :], _dot(k, tl.trans(k), EXACT) * between * beta, 0.0)
            kept = tl.exp(faded)[:, None]
            changes = _dot(_inverse(lower, EXACT), beta * (v - kept * _dot(k, state, EXACT)), EXACT)
            result = kept * _dot(q, state, EXACT) + _dot(
                _dot(q, tl.trans(k), EXACT) * between, changes, EXACT
            )
            tl.store(
                raw + row[:, None] * S.width + values[None, :], result, live[:, None] & real_values[None, :]
            )
            state = state * tl.exp(whole) + _dot(tl.trans(k), changes * tl.exp(whole - faded)[:, None], EXACT)
            ends = ((position + count) % S.page_size == 0) | (_has(rows, cursor, count, row_count) == 0)
            if (position < known) & (ends | (position + count == known)):
                tl.store(_state(cache, pages + first_page, position, layer, S) + held, state, real)
        cursor += count


@triton.jit
def finish(
    raw, qkvz, norm, rows, pages, cache, out, layer, row_count,
    S: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, SHARE: tl.constexpr,
):  # fmt: skip
    """Norms and gates `HEADS` heads of a row, and keeps a `SHARE` of its input for later steps."""
    row, part, d = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    position, first_page = _place(rows, row)
    head, own = part * HEADS + tl.arange(0, HEADS)[:, None], qkvz + row.to(tl.int64) * (S.channels + S.width)
    at, real = head * S.value_dim + d, (head < S.value_heads) & (d < S.value_dim)
    x = tl.load(raw + row.to(tl.int64) * S.width + at, real & (position >= 0), 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / S.value_dim + S.eps) * tl.load(norm + d, d < S.value_dim).to(
        tl.float32
    )
    result = gated(tl.load(own + S.channels + at, real).to(tl.float32), x, "silu", 0.0, 1.0)
    tl.store(out + row.to(tl.int64) * S.width + at, result, real)
    replaced = (position % S.page_size + S.taps < S.page_size) & _has(rows, row, S.taps, row_count)
    known = tl.load(rows + row * ROW_FIELDS + EXTENT)
    if (position >= 0) & (position < known) & ((replaced == 0) | (position + S.taps >= known)):
        c = part * SHARE + tl.arange(0, SHARE)
        inputs = tl.load(own + c, c < S.channels).to(tl.float32)
        tl.store(_input(cache, pages + first_page, position, layer, S) + c, inputs, c < S.channels)
