"""A gated delta net: its convolution, the recurrence for single rows and in chunks, and its gated norm.

`mixed` has each row's q, k and v after the convolution, and `raw` its result before the norm.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .numbers import gated
from .recurrence import convolved, in_chunks, keep_input, position_of, product, silu, softplus, state_at


class Shape(NamedTuple):
    """The sizes of `ops.DeltaNet`, which kernels take as `S`."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool
    channels: int
    width: int
    eps: float


@triton.jit
def _mixed(qkvz, conv, batch, row, c, real, L: tl.constexpr):
    return silu(convolved(qkvz, conv, None, batch, row, c, real, L))


@triton.jit
def convolve(
    qkvz, conv, rows, pages, cache, mixed, layer, first_row, row_count,
    S: tl.constexpr, L: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Convolves `HEADS` heads of one row. Those of q and k come first."""
    row, head = first_row + tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    keyed, d = head < 2 * S.key_heads, tl.arange(0, BLOCK)[None, :]
    c = d + tl.where(keyed, head * S.key_dim, (head - 2 * S.key_heads) * S.value_dim + (S.channels - S.width))
    real = (d < tl.where(keyed, S.key_dim, S.value_dim)) & (c < S.channels)
    total = _mixed(qkvz, conv, (rows, pages, cache, layer, row_count), row, c, real, L)
    factor = tl.rsqrt((tl.sum(total * total, 1)[:, None] + 1e-6) * tl.where(head < S.key_heads, S.key_dim, 1))
    tl.store(mixed + row.to(tl.int64) * S.channels + c, tl.where(keyed, total * factor, total), real)


@triton.jit
def _rates(ba, decay, step_bias, row, head, S: tl.constexpr):
    """The logarithm of what the state fades by, and beta."""
    b = tl.load(ba + row * (2 * S.value_heads) + head).to(tl.float32)
    a = tl.load(ba + (2 * row + 1) * S.value_heads + head).to(tl.float32) + tl.load(step_bias + head).to(
        tl.float32
    )
    return tl.load(decay + head).to(tl.float32) * softplus(a), 1 / (1 + tl.exp(-b))


@triton.jit
def _columns(S: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr):
    """A program has `BV` columns of one head's state: their places in q, in v and in the state, and masks."""
    head, i, j = tl.program_id(0), tl.arange(0, BK), tl.program_id(1) * BV + tl.arange(0, BV)
    key_head = head % S.key_heads if S.tiled else head // (S.value_heads // S.key_heads)
    held = (head * S.key_dim + i[:, None]) * S.value_dim + j[None, :]
    return key_head * S.key_dim + i, head * S.value_dim + j, held, i < S.key_dim, j < S.value_dim


@triton.jit
def step(
    qkvz, conv, ba, decay, step_bias, rows, pages, cache, raw, layer, row_count,
    S: tl.constexpr, L: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """One row that is alone in its sequence. It convolves what it needs itself, which saves a launch."""
    row, batch = tl.program_id(2), (rows, pages, cache, layer, row_count)
    position = position_of(batch, row)
    if position >= 0:
        keys, values, held, real_keys, real_values = _columns(S, BK, BV)
        real = real_keys[:, None] & real_values[None, :]
        state = tl.load(state_at(batch, row, position - 1, L) + held, real & (position > 0), 0.0)
        q = _mixed(qkvz, conv, batch, row, keys, real_keys, L)
        k = _mixed(qkvz, conv, batch, row, keys + S.key_heads * S.key_dim, real_keys, L)
        v = _mixed(qkvz, conv, batch, row, values + (S.channels - S.width), real_values, L)
        q, k = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * S.key_dim), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
        fading, beta = _rates(ba, decay, step_bias, row, tl.program_id(0), S)
        state *= tl.exp(fading)
        state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
        tl.store(state_at(batch, row, position, L) + held, state, real)
        tl.store(raw + row * S.width + values, tl.sum(state * q[:, None], 0), real_values)


@triton.jit
def _inverse(lower, EXACT: tl.constexpr):
    """Inverts one plus a strictly lower triangle, from diagonal blocks that double in size."""
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    result = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    for level in tl.static_range(1, 8):
        if (1 << level) < lower.shape[0]:
            result -= product(
                product(result, tl.where((i ^ j) >> level == 1, lower, 0.0), EXACT), result, EXACT
            )
    return result


@triton.jit
def _advance(operands, columns, state, row, live, m, S: tl.constexpr, L: tl.constexpr, EXACT: tl.constexpr):
    """What each token adds to the state depends on what those before it added: a triangular system."""
    mixed, ba, decay, step_bias, raw = operands
    keys, values, _, real_keys, real_values = columns
    own = mixed + row[:, None] * S.channels
    q = tl.load(own + keys[None, :], real_keys[None, :], 0.0)
    k = tl.load(own + keys[None, :] + S.key_heads * S.key_dim, real_keys[None, :], 0.0)
    v = tl.load(own + values[None, :] + (S.channels - S.width), real_values[None, :], 0.0)
    fading, beta = _rates(ba, decay, step_bias, row, tl.program_id(0), S)
    fading, beta = tl.where(live, fading, 0.0), tl.where(live, beta, 0.0)[:, None]
    faded, whole = tl.cumsum(fading, 0), tl.sum(fading)
    between = tl.exp(tl.where(m[:, None] >= m[None, :], faded[:, None] - faded[None, :], float("-inf")))
    lower = tl.where(m[:, None] > m[None, :], product(k, tl.trans(k), EXACT) * between * beta, 0.0)
    kept = tl.exp(faded)[:, None]
    changes = product(_inverse(lower, EXACT), beta * (v - kept * product(k, state, EXACT)), EXACT)
    result = kept * product(q, state, EXACT) + product(
        product(q, tl.trans(k), EXACT) * between, changes, EXACT
    )
    tl.store(raw + row[:, None] * S.width + values[None, :], result, live[:, None] & real_values[None, :])
    return state * tl.exp(whole) + product(tl.trans(k), changes * tl.exp(whole - faded)[:, None], EXACT)


@triton.jit
def chunks(
    mixed, ba, decay, step_bias, rows, pages, cache, raw, layer, first_row, row_count,
    S: tl.constexpr, L: tl.constexpr,
    BM: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    operands, batch = (mixed, ba, decay, step_bias, raw), (rows, pages, cache, layer, row_count)
    in_chunks(_advance, operands, _columns(S, BK, BV), batch, first_row, S, L, BM, EXACT)


@triton.jit
def finish(
    raw, qkvz, norm, rows, pages, cache, out, layer, row_count,
    S: tl.constexpr, L: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, SHARE: tl.constexpr,
):  # fmt: skip
    """Norms and gates `HEADS` heads of a row, and keeps a `SHARE` of its input for later steps."""
    row, part, d = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    batch = rows, pages, cache, layer, row_count
    position = position_of(batch, row)
    head, own = part * HEADS + tl.arange(0, HEADS)[:, None], qkvz + row.to(tl.int64) * (S.channels + S.width)
    at, real = head * S.value_dim + d, (head < S.value_heads) & (d < S.value_dim)
    x = tl.load(raw + row.to(tl.int64) * S.width + at, real & (position >= 0), 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / S.value_dim + S.eps) * tl.load(norm + d, d < S.value_dim).to(
        tl.float32
    )
    result = gated(tl.load(own + S.channels + at, real).to(tl.float32), x, "silu", 0.0, 1.0)
    tl.store(out + row.to(tl.int64) * S.width + at, result, real)
    keep_input(qkvz, batch, row, part * SHARE + tl.arange(0, SHARE), L)
