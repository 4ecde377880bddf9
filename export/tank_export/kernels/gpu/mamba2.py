"""Mamba-2: its convolution, the recurrence for single rows and in chunks, and its gated norm.

`mixed` has each row's x, B and C after the convolution, and `raw` its result before the gate.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .recurrence import convolved, in_chunks, keep_input, position_of, product, silu, softplus, state_at


class Shape(NamedTuple):
    """The sizes of `ops.Mamba2`, which kernels take as `S`."""

    heads: int
    head_dim: int
    groups: int
    state_size: int
    width: int
    eps: float


@triton.jit
def convolve(
    x, conv, conv_bias, rows, pages, cache, mixed, layer, first_row, row_count,
    L: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, c = first_row + tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = convolved(x, conv, conv_bias, (rows, pages, cache, layer, row_count), row, c, c < L.channels, L)
    tl.store(mixed + row.to(tl.int64) * L.channels + c, silu(total), c < L.channels)


@triton.jit
def _columns(S: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr):
    """A program has `BV` columns of one head's state: their places in B, in x and in the state, and masks."""
    head, i, j = tl.program_id(0), tl.arange(0, BK), tl.program_id(1) * BV + tl.arange(0, BV)
    held = (head * S.state_size + i[:, None]) * S.head_dim + j[None, :]
    keys = S.width + head // (S.heads // S.groups) * S.state_size + i
    return keys, head * S.head_dim + j, held, i < S.state_size, j < S.head_dim


@triton.jit
def _of_head(vector):
    return tl.load(vector + tl.program_id(0)).to(tl.float32)


@triton.jit
def _step_size(x, step_bias, row, S: tl.constexpr, L: tl.constexpr):
    return softplus(_of_head(x + row * L.row_width + (S.width + L.channels)) + _of_head(step_bias))


@triton.jit
def step(
    x, conv, conv_bias, decay, step_bias, skip, rows, pages, cache, raw, layer, row_count,
    S: tl.constexpr, L: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """One row that is alone in its sequence. It convolves what it needs itself, which saves a launch."""
    row, batch = tl.program_id(2), (rows, pages, cache, layer, row_count)
    position = position_of(batch, row)
    if position >= 0:
        keys, values, held, real_keys, real_values = _columns(S, BK, BV)
        real = real_keys[:, None] & real_values[None, :]
        state = tl.load(state_at(batch, row, position - 1, L) + held, real & (position > 0), 0.0)
        b = silu(convolved(x, conv, conv_bias, batch, row, keys, real_keys, L))
        c = silu(convolved(x, conv, conv_bias, batch, row, keys + S.groups * S.state_size, real_keys, L))
        v = silu(convolved(x, conv, conv_bias, batch, row, values, real_values, L))
        size = _step_size(x, step_bias, row, S, L)
        state = state * tl.exp(_of_head(decay) * size) + b[:, None] * (size * v)[None, :]
        tl.store(state_at(batch, row, position, L) + held, state, real)
        tl.store(
            raw + row * S.width + values, tl.sum(state * c[:, None], 0) + _of_head(skip) * v, real_values
        )


@triton.jit
def _advance(operands, columns, state, row, live, m, S: tl.constexpr, L: tl.constexpr, EXACT: tl.constexpr):
    """Within a chunk it is attention without a softmax."""
    x, mixed, decay, step_bias, skip, raw = operands
    keys, values, _, real_keys, real_values = columns
    own = mixed + row[:, None] * L.channels
    b = tl.load(own + keys[None, :], real_keys[None, :], 0.0)
    c = tl.load(own + keys[None, :] + S.groups * S.state_size, real_keys[None, :], 0.0)
    v = tl.load(own + values[None, :], real_values[None, :], 0.0)
    sizes = tl.where(live, _step_size(x, step_bias, row, S, L), 0.0)
    fading = _of_head(decay) * sizes
    # A difference of two running sums would lose the small steps that follow a very large one.
    spans = tl.cumsum(tl.where(m[:, None] > m[None, :], fading[:, None], 0.0), 0)
    between = tl.where(m[:, None] >= m[None, :], tl.exp(spans), 0.0)
    changes = v * sizes[:, None]
    result = tl.exp(tl.cumsum(fading, 0))[:, None] * product(c, state, EXACT) + _of_head(skip) * v
    result += product(product(c, tl.trans(b), EXACT) * between, changes, EXACT)
    tl.store(raw + row[:, None] * S.width + values[None, :], result, live[:, None] & real_values[None, :])
    to_end = tl.sum(tl.where(m[:, None] == m.shape[0] - 1, between, 0.0), 0)
    return state * tl.exp(tl.sum(fading)) + product(tl.trans(b), changes * to_end[:, None], EXACT)


@triton.jit
def chunks(
    x, mixed, decay, step_bias, skip, rows, pages, cache, raw, layer, first_row, row_count,
    S: tl.constexpr, L: tl.constexpr,
    BM: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    operands, batch = (x, mixed, decay, step_bias, skip, raw), (rows, pages, cache, layer, row_count)
    in_chunks(_advance, operands, _columns(S, BK, BV), batch, first_row, S, L, BM, EXACT)


@triton.jit
def finish(
    raw, x, norm, rows, pages, cache, out, layer, row_count,
    S: tl.constexpr, L: tl.constexpr, BLOCK: tl.constexpr, SHARE: tl.constexpr,
):  # fmt: skip
    """Gates and norms one group of a row, and keeps a `SHARE` of its input for later steps."""
    SIZE: tl.constexpr = S.width // S.groups
    row, group, i = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    batch, at = (rows, pages, cache, layer, row_count), group * SIZE + i
    live = (i < SIZE) & (position_of(batch, row) >= 0)
    y = tl.load(raw + row * S.width + at, live, 0.0)
    y *= silu(tl.load(x + row * L.row_width + at, live, 0.0).to(tl.float32))
    y *= tl.rsqrt(tl.sum(y * y) / SIZE + S.eps) * tl.load(norm + at, i < SIZE).to(tl.float32)
    tl.store(out + row * S.width + at, y, i < SIZE)
    keep_input(x, batch, row, group * SHARE + tl.arange(0, SHARE), L)
