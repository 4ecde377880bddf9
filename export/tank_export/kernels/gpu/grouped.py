"""The kernels that only codes in groups have: the product with one row, and the embedding."""

import triton
import triton.language as tl

from .decoders.grouped import factors, level, load, place, quads
from .linear import normed
from .numbers import load_if
from .rows import ROW_FIELDS, TOKEN


@triton.jit
def _add_products(total, quad, near, far, PTX: tl.constexpr):
    """Adds four codes times two pairs of int16."""
    if PTX:
        return tl.inline_asm_elementwise(
            "{ .reg .b32 t; dp2a.lo.s32.u32 t, $3, $2, $1; dp2a.hi.s32.u32 $0, $4, $2, t; }",
            "=r,r,r,r,r",
            [total, quad, near, far],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        total += (quad & 255) * (near << 16 >> 16) + ((quad >> 8) & 255) * (near >> 16)
        return total + ((quad >> 16) & 255) * (far << 16 >> 16) + ((quad >> 24) & 255) * (far >> 16)


@triton.jit
def _columns(x):
    """A tuple of the columns of `x`, each `[rows, 1]`."""
    if x.shape[1] == 1:
        return (x,)
    else:
        first, second = tl.split(tl.permute(tl.reshape(x, x.shape[0], 2, x.shape[1] // 2), (0, 2, 1)))
        return _columns(first) + _columns(second)


@triton.jit
def _chunk_products(values, codes, scales, D: tl.constexpr):
    """Each 32 inputs become int16 under one step, so that two products take one instruction."""
    CHUNKS: tl.constexpr = values.shape[0]
    HALVES: tl.constexpr = 2 if D.group < 32 else 1
    unit = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30) * (1 / 32766)
    # Adding this leaves the nearest integer in the low bits.
    rounded = (values * (1 / unit) + 12582912.0).to(tl.int32, bitcast=True)
    even, odd = tl.split(tl.reshape(rounded, CHUNKS, 16, 2))
    pairs = _columns((even & 0xFFFF) | (odd << 16))
    totals = _columns(tl.sum(tl.reshape(values, CHUNKS, HALVES, 32 // HALVES), 2))
    sums = tl.zeros(codes[0].shape, tl.float32)
    for half in tl.static_range(HALVES):
        total = tl.zeros(codes[0].shape, tl.int32)
        for h in tl.static_range(half, half + 2 // HALVES):
            for t in tl.static_range(4):
                total = _add_products(total, codes[2 * t + h], pairs[8 * h + t], pairs[8 * h + 4 + t], D.ptx)
        step, zero, minimum = scales[half]
        sums += step * (total.to(tl.float32) * unit - zero * totals[half]) - minimum * totals[half]
    return sums


@triton.jit
def _level_products(values, codes, scales, D: tl.constexpr):
    """The same for levels that are floats, and so cannot be multiplied as integers."""
    inputs, sums = _columns(values), tl.zeros(codes[0].shape, tl.float32)
    for h in tl.static_range(2):
        total = tl.zeros(codes[0].shape, tl.float32)
        for t in tl.static_range(4):
            for byte in tl.static_range(4):
                total += level(codes[2 * t + h], byte, D) * inputs[16 * h + 2 * t + byte // 2 * 8 + byte % 2]
        sums += scales[h][0] * total
    return sums


@triton.jit
def row_products(
    inputs, norm, order, weight, scale, n,
    C: tl.constexpr, M: tl.constexpr, LOAD: tl.constexpr, D: tl.constexpr, EPS: tl.constexpr,
    BK: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """As `linear.row_products`, for several inputs. A thread has one chunk of a few rows at a time."""
    CHUNKS: tl.constexpr = BK // 32
    K: tl.constexpr = M.inputs
    BN: tl.constexpr = n.shape[0]
    n = place(n, tl.arange(0, BN))
    n = (n[0][None, :], n[1][None, :])
    totals = [(tl.zeros((CHUNKS, BN), tl.float32), tl.zeros((CHUNKS, 32), tl.float32)) for _ in inputs]
    for start in tl.range(0, K // 32, CHUNKS, num_stages=1, loop_unroll_factor=UNROLL):
        chunk = start + tl.arange(0, CHUNKS)[:, None]
        k = chunk * 32 + tl.arange(0, 32)[None, :]
        inside, chunk = k < K, tl.minimum(chunk, K // 32 - 1)
        codes = quads(weight, n, chunk, 0, K, D) + quads(weight, n, chunk, 1, K, D)
        codes += quads(weight, n, chunk, 2, K, D) + quads(weight, n, chunk, 3, K, D)
        scales = (
            factors(scale, n, chunk * 32, D),
            factors(scale, n, chunk * 32 + (16 if D.group < 32 else 0), D),
        )
        k, updated = k if order is None else load_if(order + k, inside, K % BK == 0), ()
        for i in tl.static_range(len(inputs)):
            sums, squares = totals[i]
            values = load_if(inputs[i] + k, inside, K % BK == 0).to(tl.float32)
            if norm is not None:
                squares += values * values
                values *= load_if(norm + k, inside, K % BK == 0).to(tl.float32)
            if D.storage is not None and D.codebook is None:
                sums += _level_products(values, codes, scales, D)
            else:
                sums += _chunk_products(values, codes, scales, D)
            updated += ((sums, squares),)
        totals = updated
    return [normed(tl.sum(each[0], 0), each[1], norm, K, EPS) for each in totals]


@triton.jit
def embedding(
    indices, table, scale, out,
    WIDTH: tl.constexpr, MULTIPLIER: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    token = tl.load(indices + row * ROW_FIELDS + TOKEN + tl.arange(0, 1))
    values = load(table, scale, token, start, BLOCK, WIDTH, tl.float32, D) * MULTIPLIER
    columns = start + tl.arange(0, BLOCK)[None, :]
    tl.store(out + row * WIDTH + columns, values.to(out.dtype.element_ty), columns < WIDTH)
