"""Products with fp8 weights: for a few rows that stay wide, and for many rows under blocks of scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mma_v2,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..experts import stack_rows
from ..linear import biased, column_scales, store_outputs
from ..numbers import READ_ONCE, gated, with_activation
from .layouts import along, by_rows, mma_sums, tile_pointers, wgmma_sums
from .operands import widened
from .products import STEP, batch_rows, own_items, summed_over_warps
from .ring import REGISTERS, await_empty, await_full, new_ring, release

#: The side of a block of scales. A tile of `blocks` is one block high, and two wide.
BLOCK = gl.constexpr(128)


@gluon.jit
def few_rows(
    x, batch, matrix, start, stop, C: gl.constexpr, M: gl.constexpr, P: gl.constexpr, BM: gl.constexpr
):
    """Widens the weights in registers, and multiplies by `mma`. The warps divide K among them."""
    weight, scale, tile, expert = matrix
    SUMS: gl.constexpr = mma_sums(P.k_warps)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 16)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, 16)
    SPAN: gl.constexpr = P.k_warps * STEP
    n = stack_rows(
        tile, gl.arange(0, P.width, gl.SliceLayout(0, gl.SliceLayout(2, LEFT))), expert, C, P.experts
    )
    columns = along(0, P.k_warps, LEFT, 3) * STEP + along(2, STEP, LEFT, 3)
    weights = weight + n.to(gl.int64)[None, :, None] * P.inputs + columns
    n = stack_rows(
        tile, gl.arange(0, P.width, gl.SliceLayout(0, gl.SliceLayout(2, SUMS))), expert, C, P.experts
    )[None, :, None]
    m, k = along(2, BM, RIGHT, 3), along(0, P.k_warps, RIGHT, 3) * STEP + along(1, STEP, RIGHT, 3)
    inputs = x + (batch_rows(batch, m) // P.sharing).to(gl.int64) * P.inputs + k
    words = _fetch(weights, columns, start, stop, P)
    sums = gl.zeros((P.k_warps, P.width, BM), gl.float32, SUMS)
    for step in range(start, stop):
        rows = gl.load(inputs + step * SPAN, (m < batch[2]) & (k < P.inputs - step * SPAN), 0.0)
        following = _fetch(weights, columns, step + 1, stop, P)
        codes = gl.reshape(widened(words, rows.dtype), P.k_warps, P.width, STEP)
        codes = gl.convert_layout(codes, LEFT, assert_trivial=True)
        if M.scaling == "block":
            ACROSS: gl.constexpr = (P.inputs + M.block_columns - 1) // M.block_columns
            block = gl.minimum(
                (step * SPAN + along(0, P.k_warps, SUMS, 3) * STEP) // M.block_columns, ACROSS - 1
            )
            sums += gl.load(scale + n // M.block_rows * ACROSS + block) * mma_v2(
                codes, rows, gl.zeros_like(sums)
            )
        else:
            sums = mma_v2(codes, rows, sums)
        words = following
    if M.scaling != "block":
        sums *= column_scales(scale, n, C, M, 1.0)
    return gl.permute(summed_over_warps(sums), (1, 0))


@gluon.jit
def _fetch(weights, columns, step, stop, P: gl.constexpr):
    """A step's codes, four to a word, since a loop would carry each byte in a register of its own."""
    at = step * (P.k_warps * STEP)
    inside = columns < gl.minimum(stop * (P.k_warps * STEP), P.inputs) - at
    codes = gl.load(weights + at, inside, 0.0, eviction_policy=READ_ONCE)
    pairs = gl.reshape(codes.to(gl.uint8, bitcast=True).to(gl.int32), P.k_warps, P.width, STEP // 4, 2, 2)
    even, odd = gl.split(pairs)
    low, high = gl.split(even | (odd << 8))
    return low | (high << 16)


@gluon.jit
def _work(item, members, tiles, rows, C: gl.constexpr):
    """An item's first row, its count of rows, its expert and the first of its two blocks."""
    ACROSS: gl.constexpr = (C.ends[2] + 2 * BLOCK - 1) // (2 * BLOCK)
    if tiles is None:
        top = item % gl.cdiv(rows, BLOCK) * BLOCK
        return top, rows - top, 0, item // gl.cdiv(rows, BLOCK) * 2
    else:
        entry = tiles + 3 * (item // ACROSS)
        return gl.load(entry + 1), gl.load(entry + 2), gl.load(entry), item % ACROSS * 2


@gluon.jit
def _first_row(block, expert, C: gl.constexpr, P: gl.constexpr):
    """With a gate, the blocks alternate between the two matrices. Past the end, the last block repeats."""
    if C.gate is None:
        return expert * C.ends[0] + gl.minimum(block * BLOCK, C.ends[2] - BLOCK)
    else:
        return (block % 2 * P.experts + expert) * C.ends[0] + block // 2 * BLOCK


@gluon.jit
def _copy_tiles(x, weight, work, ring, weights, C: gl.constexpr, P: gl.constexpr):
    members, tiles, rows, items = work
    LAYOUT: gl.constexpr = by_rows(STEP, 16, 4)
    j, k, turn = along(0, BLOCK, LAYOUT, 2), along(1, STEP, LAYOUT, 2), 0
    start, stop, stride = own_items(items)
    for item in range(start, stop, stride):
        first, count, expert, block = _work(item, members, tiles, rows, C)
        if count > 0:
            inputs = x + (batch_rows((members, first, count), j) // P.sharing).to(gl.int64) * P.inputs + k
            for step in range(P.inputs // STEP):
                buffer, full = await_empty(ring, turn)
                async_copy.async_copy_global_to_shared(buffer, inputs + step * STEP, j < count)
                for half in gl.static_range(2):
                    source = weight + (
                        _first_row(block + half, expert, C, P).to(gl.int64) * P.inputs + step * STEP
                    )
                    async_copy.async_copy_global_to_shared(
                        weights.index(turn % P.buffers * 2 + half),
                        tile_pointers(source, BLOCK, STEP, P.inputs, 16),
                    )
                async_copy.mbarrier_arrive(full, increment_count=False)
                turn += 1


@gluon.jit
def _store(y, batch, top, start, residual, out, C: gl.constexpr):
    if C.activation is not None:
        y = with_activation(y, C.activation)
    y = y if C.multiplier == 1 else y * C.multiplier
    if residual is None:
        y = y.to(out.dtype.element_ty)
    y = gl.convert_layout(y, by_rows(BLOCK, 8, 4))
    m = top + gl.arange(0, 64, gl.SliceLayout(1, y.type.layout))
    columns = start + gl.arange(0, BLOCK, gl.SliceLayout(0, y.type.layout))
    store_outputs(y, batch_rows(batch, m), m < batch[2], columns, residual, out, C)


@gluon.jit
def _multiply(tensors, work, ring, weights, has_delta, C: gl.constexpr, P: gl.constexpr, TOP: gl.constexpr):
    """Computes 64 rows of each tile. A block's product is scaled and added in f32, while the other
    warpgroup has the tensor cores."""
    x_scale, scale, bias, delta, residual, out = tensors
    members, tiles, rows, items = work
    SUMS: gl.constexpr = wgmma_sums(BLOCK, 4, 32)
    STEPS: gl.constexpr = P.inputs // STEP
    turn = 0
    start, stop, stride = own_items(items)
    for item in range(start, stop, stride):
        first, count, expert, block = _work(item, members, tiles, rows, C)
        if count > 0:
            n, other_n = _first_row(block, expert, C, P), _first_row(block + 1, expert, C, P)
            scales, other_scales = scale + n // BLOCK * STEPS, scale + other_n // BLOCK * STEPS
            y, other = gl.zeros((64, BLOCK), gl.float32, SUMS), gl.zeros((64, BLOCK), gl.float32, SUMS)
            for step in range(STEPS):
                factor, other_factor = gl.load(scales + step), gl.load(other_scales + step)
                inputs, at = await_full(ring, turn).slice(TOP, 64), turn % P.buffers * 2
                product = warpgroup_mma(
                    inputs, weights.index(at).permute((1, 0)), gl.zeros_like(y), use_acc=False
                )
                # Without this wait the next product would start early, and need registers of its own.
                y, product = warpgroup_mma_wait(0, [y + product * factor, product])
                product = warpgroup_mma(inputs, weights.index(at + 1).permute((1, 0)), product, use_acc=False)
                release(ring, turn)
                other += product * other_factor
                turn += 1
            m, j = (
                TOP + gl.arange(0, 64, gl.SliceLayout(1, SUMS)),
                gl.arange(0, BLOCK, gl.SliceLayout(0, SUMS)),
            )
            batch = members, first, count
            own = batch_rows(batch, m)
            row_scales = gl.load(x_scale + own // P.sharing)[:, None]
            y = biased(y * row_scales, own, m < count, n + j, bias, delta, has_delta, C)
            other = biased(other * row_scales, own, m < count, other_n + j, bias, delta, has_delta, C)
            if C.gate is None:
                _store(y, batch, TOP, block * BLOCK, residual, out, C)
                _store(other, batch, TOP, (block + 1) * BLOCK, residual, out, C)
            else:
                _store(
                    gated(y, other, C.gate, C.limit, C.slope),
                    batch,
                    TOP,
                    block // 2 * BLOCK,
                    residual,
                    out,
                    C,
                )


@gluon.jit
def blocks(
    x, x_scale, weight, scale, bias, delta, residual, members, tiles, out, rows, items, has_delta,
    C: gl.constexpr, P: gl.constexpr, COPY_REGISTERS: gl.constexpr,
):  # fmt: skip
    """A linear, or with `tiles` the experts. A program stays on its processor and takes `items` in turn."""
    ring = new_ring(gl.float8e4nv, (P.buffers, BLOCK, STEP), 128)
    weights = gl.allocate_shared_memory(gl.float8e4nv, (2 * P.buffers, BLOCK, STEP), ring[0].layout)
    work, tensors = (members, tiles, rows, items), (x_scale, scale, bias, delta, residual, out)
    gl.warp_specialize(
        [
            (_multiply, (tensors, work, ring, weights, has_delta, C, P, 0)),
            (_multiply, (tensors, work, ring, weights, has_delta, C, P, 64)),
            (_copy_tiles, (x, weight, work, ring, weights, C, P)),
        ],
        [4, 4],
        [(REGISTERS - COPY_REGISTERS) // 2, COPY_REGISTERS],
    )
