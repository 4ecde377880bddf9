"""The products of experts. Rows between the two stages are by choice: see `routing.py`.

The stacks of gate and up are adjacent in memory, so they form one matrix, as those of a linear do.
"""

import triton
import triton.language as tl

from .linear import activated, biased, finish, matrix_rows, tile_products


@triton.jit
def stack_rows(tile, j, expert, C: tl.constexpr, EXPERTS: tl.constexpr):
    """As `matrix_rows`, within the stacks of all experts."""
    n = matrix_rows(tile, j, C)
    if C.gate is not None:
        n += tl.where(n >= C.ends[0], (EXPERTS - 1) * C.ends[0], 0)
    return n + expert * C.ends[0]


@triton.jit
def matvec(
    x, norm, order, weight, scale, bias, ids, weights, residual, out,
    C: tl.constexpr, M: tl.constexpr, LOAD: tl.constexpr, D: tl.constexpr, PRODUCTS: tl.constexpr,
    EPS: tl.constexpr, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Multiplies one choice's row of `x`. With `weights`, it sums the products of all a row's choices."""
    SUMMED: tl.constexpr = 1 if weights is None else CHOSEN
    WIDTH: tl.constexpr = BN if C.gate is None else BN // 2
    tile, result = tl.program_id(0), tl.program_id(1)
    columns = tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((1, WIDTH), tl.float32)
    if residual is not None:
        total += tl.load(residual + result * C.ends[0] + columns, columns < C.ends[0]).to(tl.float32)
    for slot in tl.static_range(SUMMED):
        choice = result * SUMMED + slot
        expert = tl.load(ids + choice)
        n = stack_rows(tile, tl.arange(0, BN), expert, C, EXPERTS)
        row = x + (choice // CHOSEN if weights is None else choice) * M.inputs
        own_order = None if order is None else order + expert * M.inputs
        y = PRODUCTS((row,), norm, own_order, weight, scale, n, C, M, LOAD, D, EPS, BK, UNROLL)[0]
        y = activated(biased(y, None, None, n, bias, None, 0, C), C)
        total += y if weights is None else y * tl.load(weights + choice)
    tl.store(out + result * C.ends[0] + columns, total.to(out.dtype.element_ty), columns < C.ends[0])


@triton.jit
def matmul(
    x, x_scale, weight, scale, bias, members, tiles, out,
    C: tl.constexpr, M: tl.constexpr, LOAD: tl.constexpr, D: tl.constexpr, EXPERTS: tl.constexpr,
    SHARING: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    """Multiplies a tile of choices by `BN` rows of its expert. `SHARING` choices read one row of `x`."""
    across: tl.constexpr = (C.ends[2] + BN - 1) // BN
    tile, entry = tl.program_id(0) % across, tiles + 3 * (tl.program_id(0) // across)
    count = tl.load(entry + 2)
    if count > 0:
        m, n = tl.arange(0, BM), stack_rows(tile, tl.arange(0, BN), tl.load(entry), C, EXPERTS)
        choice = tl.load(members + tl.load(entry + 1) + m % count)
        y = tile_products(x, x_scale, weight, scale, choice // SHARING, n, 0, C, M, LOAD, D, BK, 1, SWAP)
        finish(y, choice, m < count, n, tile, bias, None, 0, None, out, C)
