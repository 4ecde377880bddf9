"""Linear layers: a mat-vec for one row, and a tensor-core product for more.

The matrices of one op are adjacent in memory, as are their scales and biases, so they form one `[N, K]`
matrix. `M`, `LOAD` and `D` say how it is stored, and `C` what becomes of its products.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .numbers import (
    READ_ONCE,
    dot,
    fp8_as_bf16,
    gated,
    load_if,
    load_row,
    narrow,
    round_fp8,
    widen,
    with_activation,
)


class Decoding(NamedTuple):
    """How the decoder `LOAD` reads a row, as `formats.base.Storage` explains. Kernels take it as `D`."""

    planes: int
    segments: int
    #: The decoded values are still to be multiplied by this.
    factor: float
    #: Whether the decoder may use inline PTX.
    ptx: bool


class Matrix(NamedTuple):
    """The width of a matrix and what its scales cover. Kernels take it as `M`."""

    inputs: int
    scaling: str
    block_rows: int
    block_columns: int


class Columns(NamedTuple):
    """What becomes of the products. Kernels take it as `C`."""

    #: Each of the joined matrices ends at one of these rows.
    ends: tuple[int, ...]
    gate: str | None
    #: With a gate, a tile's columns alternate between the two matrices in runs of this length, so that each
    #: thread holds both halves of its outputs.
    alternate: int
    multiplier: float
    #: These two belong to gpt-oss's clamped gate.
    limit: float = 0.0
    slope: float = 1.0
    activation: str | None = None


@triton.jit
def round_rows(
    x, norm, input_scale, order, ids, out, out_scale,
    K: tl.constexpr, EPS: tl.constexpr, ACTIVATIONS: tl.constexpr, LARGEST: tl.constexpr,
    SATURATES: tl.constexpr, SHARING: tl.constexpr, INTERLEAVE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Normalizes a row and rounds it for the tensor cores. Without fp8 units, the codes are kept as f16.

    With `ids` there is a row for each choice of an expert, in that expert's order of columns, and `SHARING`
    choices read one row of `x`. `INTERLEAVE` is one of the orders that `hopper/low_bit.py` describes.
    `SATURATES` says that the chip's own conversion to fp8 clamps and rounds exactly.
    """
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if ids is not None:
        order += tl.load(ids + row) * K
    read = columns if order is None else tl.load(order + columns, columns < K, K)
    values = load_row(x + row // SHARING * K, norm, read, K, EPS)
    if ACTIVATIONS != "wide":
        if ACTIVATIONS == "static":
            scale = tl.load(input_scale)
        else:
            scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values)), 1e-12), LARGEST)
            if ACTIVATIONS == "pow2":
                scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(
                    tl.float32, bitcast=True
                )
        tl.store(out_scale + row, scale)
        # The exact quotient, without a division for each: 16-bit inputs often land on a tie between codes.
        inverse = tl.div_rn(1.0, scale)
        rough = values * inverse
        values = tl.fma(tl.fma(-rough, scale, values), inverse, rough)
        if out.dtype.element_ty == tl.float16:
            values = round_fp8(narrow(values, tl.float32, LARGEST))
        elif not SATURATES:
            values = narrow(values, out.dtype.element_ty, LARGEST)
    values = values.to(out.dtype.element_ty)
    if INTERLEAVE is not None:
        steps = tl.reshape(values, BLOCK // 128, 4, 4, 4, 2)
        values = tl.reshape(tl.permute(steps, (0, INTERLEAVE[0], INTERLEAVE[1], INTERLEAVE[2], 4)), BLOCK)
    WIDTH: tl.constexpr = K if INTERLEAVE is None else (K + 127) // 128 * 128
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def matrix_rows(tile, j, C: tl.constexpr):
    """The rows of the joined matrix for a tile's columns `j`. Those past the end repeat the last."""
    BN: tl.constexpr = j.shape[0]
    columns = tile * BN + j
    if C.gate is not None:
        own = columns // (2 * C.alternate) * C.alternate + columns % C.alternate
        if tl.constexpr(C.ends[0]) % (BN // 2) != 0:
            own = tl.minimum(own, C.ends[0] - 1)
        columns = own + columns // C.alternate % 2 * C.ends[0]
    elif tl.constexpr(C.ends[2]) % BN != 0:
        columns = tl.minimum(columns, C.ends[2] - 1)
    return columns


@triton.jit
def column_scales(scale, n, C: tl.constexpr, M: tl.constexpr, FACTOR: tl.constexpr):
    if M.scaling == "row":
        return tl.load(scale + n).to(tl.float32) * FACTOR
    elif M.scaling == "tensor":
        return tl.load(scale + (n >= C.ends[0]).to(tl.int32) + (n >= C.ends[1]).to(tl.int32))
    else:
        return (n * 0 + 1).to(tl.float32)


@triton.jit
def activated(y, C: tl.constexpr):
    if C.gate is not None:
        BM: tl.constexpr = y.shape[0]
        HALF: tl.constexpr = y.shape[1] // 2
        runs = tl.permute(tl.reshape(y, BM, HALF // C.alternate, 2, C.alternate), (0, 1, 3, 2))
        first, second = tl.split(tl.reshape(runs, BM, HALF, 2))
        y = gated(first, second, C.gate, C.limit, C.slope)
    elif C.activation is not None:
        y = with_activation(y, C.activation)
    return y if C.multiplier == 1 else y * C.multiplier


@triton.jit
def biased(y, m, live, n, bias, delta, has_delta, C: tl.constexpr):
    """Adds the biases and the adapter's delta to the products of the rows `m` with the matrix's rows `n`."""
    if bias is not None:
        y += tl.load(bias + n).to(tl.float32)[None, :]
    if delta is not None:  # noqa: SIM102
        if has_delta:
            y += tl.load(delta + m.to(tl.int64)[:, None] * C.ends[2] + n[None, :], live[:, None], 0.0)
    return y


@triton.jit
def store_outputs(y, m, live, columns, residual, out, C: tl.constexpr):
    WIDTH: tl.constexpr = C.ends[2] if C.gate is None else C.ends[0]
    at, mask = m.to(tl.int64)[:, None] * WIDTH + columns[None, :], live[:, None] & (columns < WIDTH)[None, :]
    if residual is not None:
        y += tl.load(residual + at, mask, 0.0).to(tl.float32)
    tl.store(out + at, y.to(out.dtype.element_ty), mask)


@triton.jit
def finish(y, m, live, n, tile, bias, delta, has_delta, residual, out, C: tl.constexpr):
    """Turns a tile of scaled products into outputs, and stores the rows that are `live`."""
    y = activated(biased(y, m, live, n, bias, delta, has_delta, C), C)
    store_outputs(y, m, live, tile * y.shape[1] + tl.arange(0, y.shape[1]), residual, out, C)


@triton.jit
def _under_blocks(weights, scale, n, start, M: tl.constexpr):
    """Scales the columns from `start` on. A thread's 8 adjacent weights share one load of their scale."""
    RUNS: tl.constexpr = weights.shape[1] // 8
    across = tl.minimum(start + 8 * tl.arange(0, RUNS), M.inputs - 1) // M.block_columns
    scales = tl.load(scale + n[:, None] // M.block_rows * tl.cdiv(M.inputs, M.block_columns) + across)
    return (weights.reshape(n.shape[0], RUNS, 8) * scales[:, :, None]).reshape(weights.shape)


@triton.jit
def row_products(
    inputs, norm, order, weight, scale, n,
    C: tl.constexpr, M: tl.constexpr, LOAD: tl.constexpr, D: tl.constexpr, EPS: tl.constexpr,
    BK: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Multiplies the one row of the tuple `inputs`, unrounded, by the matrix's rows `n`."""
    tl.static_assert(len(inputs) == 1)
    SPAN: tl.constexpr = M.inputs // D.segments
    EVEN: tl.constexpr = SPAN % BK == 0
    factor = column_scales(scale, n, C, M, D.factor)
    matrix = weight + n.to(tl.int64)[:, None] * (D.planes * SPAN)
    sums, squares = tl.zeros((n.shape[0], BK), tl.float32), tl.zeros((1, BK), tl.float32)
    for start in tl.range(0, SPAN, BK, num_stages=1, loop_unroll_factor=UNROLL):
        # With 8 adjacent elements a thread, both operands meet without passing through shared memory.
        k = tl.max_contiguous(start + tl.arange(0, BK), 8)[None, :]
        segments = LOAD(matrix + k, k < SPAN, SPAN, EVEN, READ_ONCE)
        for segment in tl.static_range(len(segments)):
            weights = widen(segments[segment]).to(tl.float32)
            if M.scaling == "block":
                weights = _under_blocks(weights, scale, n, start, M)
            values = load_if(inputs[0] + segment * SPAN + k, k < SPAN, EVEN).to(tl.float32)
            if norm is not None:
                squares += values * values
                values *= load_if(norm + segment * SPAN + k, k < SPAN, EVEN).to(tl.float32)
            sums += weights * values
    return (normed(tl.sum(sums, 1) * factor, squares, norm, M.inputs, EPS),)


@triton.jit
def normed(sums, squares, norm, K: tl.constexpr, EPS: tl.constexpr):
    """One row of products, divided by the RMS of its input if there is a norm."""
    return sums[None, :] if norm is None else sums[None, :] * tl.rsqrt(tl.sum(squares) / K + EPS)


@triton.jit
def matvec(
    x, norm, order, weight, scale, bias, delta, residual, out, rows, has_delta,
    C: tl.constexpr, M: tl.constexpr, LOAD: tl.constexpr, D: tl.constexpr, PRODUCTS: tl.constexpr,
    EPS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Up to `BM` rows, bound by memory bandwidth. `PRODUCTS` is `row_products`, or that of `grouped.py`."""
    tile, inputs = tl.program_id(0), (x,)
    for i in tl.static_range(1, BM):
        inputs += (x + tl.minimum(i, rows - 1) * M.inputs,)
    n = matrix_rows(tile, tl.arange(0, BN), C)
    ys = PRODUCTS(inputs, norm, order, weight, scale, n, C, M, LOAD, D, EPS, BK, UNROLL)
    for i in tl.static_range(BM):
        m = i + tl.arange(0, 1)
        finish(ys[i], m, m < (1 if i == 0 else rows), n, tile, bias, delta, has_delta, residual, out, C)


@triton.jit
def _awaited(y):
    """Makes Hopper finish a product whose left operand was decoded into registers.

    Triton 3.6 and 3.7 would leave it running into the next step, which overwrites those registers.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [y], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def _blocks(scale, n, M: tl.constexpr):
    """Where the scales of a tile's rows start. Each half of a narrow tile lies in one block."""
    ACROSS: tl.constexpr = (M.inputs + M.block_columns - 1) // M.block_columns
    if M.block_rows % (n.shape[0] // 2) == 0:
        return scale + tl.min(n) // M.block_rows * ACROSS, scale + tl.max(n) // M.block_rows * ACROSS
    else:
        return (scale + n // M.block_rows * ACROSS,)


@triton.jit
def _block_scales(blocks, k, M: tl.constexpr):
    across = tl.minimum(k, M.inputs - 1) // M.block_columns
    return [tl.load(each + across) for each in blocks]


@triton.jit
def _by_column(scales, n, C: tl.constexpr):
    if len(scales) == 1:
        return scales[0]
    else:
        j = tl.arange(0, n.shape[0])
        return tl.where(j < n.shape[0] // 2 if C.gate is None else j % 2 == 0, scales[0], scales[1])


@triton.jit
def tile_products(
    x, x_scale, weight, scale, read, n, split,
    C: tl.constexpr, M: tl.constexpr, LOAD: tl.constexpr, D: tl.constexpr,
    BK: tl.constexpr, SPLITS: tl.constexpr, SWAP: tl.constexpr, live=None,
):  # fmt: skip
    """The rows `read` of `x`, or those that are `live`, by the matrix's rows `n`, over a split of K."""
    K: tl.constexpr = M.inputs
    SPAN: tl.constexpr = K // D.segments
    STEPS: tl.constexpr = (SPAN + BK * SPLITS - 1) // (BK * SPLITS)
    EVEN: tl.constexpr = SPAN % (BK * SPLITS) == 0
    first = split * (STEPS * BK)
    k = first + tl.arange(0, BK)
    inputs = x + read.to(tl.int64)[:, None] * K + k[None, :]
    matrix = weight + n.to(tl.int64)[None, :] * (D.planes * SPAN) + k[:, None]
    y = tl.zeros((n.shape[0], read.shape[0]) if SWAP else (read.shape[0], n.shape[0]), tl.float32)
    if M.scaling == "block":
        # The scales are loaded a step ahead, so that no product waits for them.
        blocks = _blocks(scale, n, M)
        upcoming = _block_scales(blocks, first, M)
    for step in range(STEPS):
        inside = k + step * BK < SPAN
        if M.scaling == "group":
            segments = (tl.trans(LOAD(weight, scale, n, first + step * BK, BK, K, x.dtype.element_ty, D)),)
        else:
            segments = LOAD(matrix + step * BK, inside[:, None], SPAN, EVEN, "")
        for segment in tl.static_range(len(segments)):
            mask = inside[None, :] if live is None else live[:, None] & (inside[None, :] | EVEN)
            a, b = (
                load_if(inputs + (segment * SPAN + step * BK), mask, EVEN and live is None),
                segments[segment],
            )
            if SWAP and D.ptx and b.dtype.is_fp8() and a.dtype == tl.bfloat16:
                b = fp8_as_bf16(b)
            elif b.dtype != a.dtype:
                b = widen(b).to(a.dtype)
            if M.scaling == "block":
                own, upcoming = upcoming, _block_scales(blocks, first + (step + 1) * BK, M)
                if SWAP:
                    y += dot(tl.trans(b), tl.trans(a), None) * _by_column(own, n, C)[:, None]
                else:
                    y += dot(a, b, None) * _by_column(own, n, C)[None, :]
            elif SWAP:
                y = dot(tl.trans(b), tl.trans(a), y)
                if D.ptx and weight.dtype.element_ty != x.dtype.element_ty:
                    y = _awaited(y)
            else:
                y = dot(a, b, y)
    if SWAP:
        y = tl.trans(y)
    y *= column_scales(scale, n, C, M, D.factor)[None, :]
    return y if x_scale is None else y * tl.load(x_scale + read)[:, None]


@triton.jit
def matmul(
    x, x_scale, weight, scale, bias, delta, residual, out, rows, has_delta,
    C: tl.constexpr, M: tl.constexpr, LOAD: tl.constexpr, D: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLITS: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    """A `[BM, BN]` tile. With `SPLITS` above 1 it is of a split of K, and `out` takes it for `sum_splits`."""
    m, tile, split = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1), tl.program_id(2)
    # Many loads of one address stall. So rows past the end wrap round, or where there are few are not read.
    n, read = matrix_rows(tile, tl.arange(0, BN), C), m % rows
    live = m < rows if BM <= 16 and M.scaling != "group" else None
    y = tile_products(x, x_scale, weight, scale, read, n, split, C, M, LOAD, D, BK, SPLITS, SWAP, live)
    if SPLITS == 1:
        finish(y, m, m < rows, n, tile, bias, delta, has_delta, residual, out, C)
    else:
        at = ((m[:, None] * tl.num_programs(1) + tile) * SPLITS + split) * BN + tl.arange(0, BN)[None, :]
        tl.store(out + at, y, (m < rows)[:, None])


@triton.jit
def widen_matrix(
    weight, scale, out,
    N: tl.constexpr, M: tl.constexpr, LOAD: tl.constexpr, D: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Decodes a matrix once, for a product with so many rows that each tile would be decoded often."""
    K: tl.constexpr = M.inputs
    SPAN: tl.constexpr = K // D.segments
    start, n = tl.program_id(0) * BK, tl.program_id(1) * BN + tl.arange(0, BN)
    k = start + tl.arange(0, BK)[None, :]
    mask, n = (n < N)[:, None] & (k < SPAN), n if N % BN == 0 else tl.minimum(n, N - 1)
    row = n.to(tl.int64)[:, None]
    if M.scaling == "group":
        segments = (LOAD(weight, scale, n, start, BK, K, out.dtype.element_ty, D),)
    else:
        segments = LOAD(weight + row * (D.planes * SPAN) + k, k < SPAN, SPAN, SPAN % BK == 0, "")
    for segment in tl.static_range(len(segments)):
        values = segments[segment] if D.factor == 1 else segments[segment].to(tl.float32) * D.factor
        tl.store(out + row * K + segment * SPAN + k, values.to(out.dtype.element_ty), mask)


@triton.jit
def sum_splits(
    partials, bias, delta, residual, out, rows, has_delta,
    C: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    m, tile = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1)
    at = (m[:, None] * tl.num_programs(1) + tile) * (SPLITS * BN) + tl.arange(0, BN)[None, :]
    y = tl.zeros((BM, BN), tl.float32)
    for split in tl.static_range(SPLITS):
        y += tl.load(partials + at + split * BN, (m < rows)[:, None], 0.0)
    n = matrix_rows(tile, tl.arange(0, BN), C)
    finish(y, m, m < rows, n, tile, bias, delta, has_delta, residual, out, C)
