"""Products with codes in groups, for linears and for experts, in which decoding overlaps the multiplying.

Weights go from memory to registers a step ahead of their use. There they are decoded into the left operand of
the tensor cores. A step is four chunks, and a thread takes one whole chunk of a few rows, so that it decodes
each scale once. The tensor cores then see a step's inputs *interleaved*: the input `32c + 8i + 2t + e` is in
the place `32t + 8i + 2c + e`. They also see the rows of a tile in another order, which is undone at the end.

`many_rows` needs its inputs in that order. `few_rows` takes them as they are, or with each in the
place `32i + 8c + 2t + e`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mma_v2,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..decoders import e2m1
from ..decoders.grouped import decode_factors, fetch_factors, fetch_words, place, quad_values, unpack_quads
from ..experts import stack_rows
from .layouts import along, by_rows, mma_sums, wgmma_sums
from .operands import left_operand, packed
from .products import STEP, batch_rows, summed_over_warps

#: Those two orders, with `c`, `i` and `t` as the axes 1, 2 and 3.
FEW_ROWS_ORDER, MANY_ROWS_ORDER = (2, 1, 3), (3, 2, 1)


@gluon.constexpr_function
def _by_chunks(width, warps, k_warps):
    """The layout of `[k_warps, width, 4]`: the warps that divide K, a tile's rows, and a step's chunks."""
    across = warps // k_warps
    return gl.BlockedLayout([1, width // (8 * across), 1], [1, 8, 4], [k_warps, across, 1], [2, 1, 0])


@gluon.constexpr_function
def _by_inputs(each, k_warps, across):
    """The layout of `[k_warps, 1, rows, STEP]`, of which all warps `across` the tile have a copy."""
    return gl.BlockedLayout([1, 1, 1, each], [1, 1, 8, 4], [k_warps, across, 1, 1], [3, 2, 1, 0])


@gluon.jit
def _places(matrix, C: gl.constexpr, P: gl.constexpr):
    """What `_fetch` needs: the two tensors, the places of the tile's rows, and each thread's first chunk."""
    weight, scale, tile, expert = matrix
    LAYOUT: gl.constexpr = _by_chunks(P.width, gl.num_warps(), P.k_warps)
    j = gl.arange(0, P.width, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    tiles, within = place(stack_rows(tile, j, expert, C, P.experts), j)
    chunk = along(0, P.k_warps, LAYOUT, 3) * 4 + along(2, 4, LAYOUT, 3)
    return weight, scale, (tiles[None, :, None], within[None, :, None]), chunk


@gluon.jit
def _fetch(matrix, step, K: gl.constexpr, D: gl.constexpr):
    """A step's words and factors, as they are stored. Past the end of a row, its last chunk repeats."""
    weight, scale, n, chunk = matrix
    chunk = gl.minimum(chunk + step * (4 * chunk.shape[0]), K // 32 - 1)
    words = ()
    for t in gl.static_range(4):
        words += (fetch_words(weight, n, chunk, t, K, D),)
    stored = (fetch_factors(scale, n, chunk * 32, D),)
    if D.group < 32:
        stored += (fetch_factors(scale, n, chunk * 32 + 16, D),)
    return words, stored


@gluon.jit
def _factors(fetched, D: gl.constexpr):
    """Those of the first and of the second 16 inputs of each chunk."""
    return decode_factors(fetched[1][0], D), decode_factors(fetched[1][len(fetched[1]) - 1], D)


@gluon.jit
def _decoded_word(words, factors, t: gl.constexpr, TYPE: gl.constexpr, D: gl.constexpr):
    low, high = factors
    if D.e2m1:
        return gl.join(
            e2m1.quad_values(words[t][0], low[0], False), e2m1.quad_values(words[t][0], high[0], True)
        )
    else:
        first, second = unpack_quads(words[t], t, D)
        first = quad_values(first, low[0], low[1], low[2], TYPE, D)
        return gl.join(first, quad_values(second, high[0], high[1], high[2], TYPE, D))


@gluon.jit
def _decoded_half(words, factors, HALF: gl.constexpr, TYPE: gl.constexpr, D: gl.constexpr):
    """The weights for 64 of a step's interleaved inputs: `[k_warps, rows, 64]` in the tensor cores' order."""
    both = gl.join(
        _decoded_word(words, factors, 2 * HALF, TYPE, D), _decoded_word(words, factors, 2 * HALF + 1, TYPE, D)
    )
    K_WARPS: gl.constexpr = both.shape[0]
    BN: gl.constexpr = both.shape[1]
    ACROSS: gl.constexpr = gl.num_warps() // K_WARPS
    both = gl.reshape(gl.permute(both, (0, 1, 6, 5, 4, 2, 3)), K_WARPS, ACROSS, 8, BN // (16 * ACROSS), 2, 64)
    return gl.reshape(gl.permute(both, (0, 3, 1, 4, 2, 5)), K_WARPS, BN, 64)


@gluon.jit
def _in_order(sums, ACROSS: gl.constexpr, D: gl.constexpr):
    """Turns the tensor cores' `[BN, BM]` into `[BM, BN]`, with the tile's rows in their own order."""
    BN: gl.constexpr = sums.shape[0]
    BM: gl.constexpr = sums.shape[1]
    sums = gl.reshape(sums * e2m1.FACTOR if D.e2m1 else sums, BN // (16 * ACROSS), ACROSS, 2, 8, BM)
    return gl.reshape(gl.permute(sums, (4, 1, 3, 0, 2)), BM, BN)


@gluon.jit
def few_rows(
    x, batch, matrix, start, stop, C: gl.constexpr, D: gl.constexpr, P: gl.constexpr, BM: gl.constexpr
):
    """Multiplies by `mma`. Each warp reads its inputs for itself, so that warps can divide K among them."""
    K: gl.constexpr = P.inputs
    SPAN: gl.constexpr = P.k_warps * STEP
    ACROSS: gl.constexpr = gl.num_warps() // P.k_warps
    SUMS: gl.constexpr = mma_sums(P.k_warps, ACROSS)
    # A load is slower for each cache line that it touches, and interleaved inputs take half as many.
    EACH: gl.constexpr = 8 if P.interleaved else 32
    INPUTS: gl.constexpr = _by_inputs(EACH, P.k_warps, ACROSS)
    WIDTH: gl.constexpr = (K + STEP - 1) // STEP * STEP if P.interleaved else K
    places = _places(matrix, C, P)
    fetched, later = _fetch(places, start, K, D), ()
    for i in gl.static_range(1, P.buffers):
        later += (_fetch(places, gl.minimum(start + i, stop - 1), K, D),)
    m, k = along(2, BM, INPUTS, 4), along(0, P.k_warps, INPUTS, 4) * STEP + along(3, STEP, INPUTS, 4)
    inputs = x + (batch_rows(batch, m) // P.sharing).to(gl.int64) * WIDTH + k
    sums = gl.zeros((P.k_warps, P.width, BM), gl.float32, SUMS)
    for step in range(start, stop):
        held = m < batch[2] if WIDTH % SPAN == 0 else (m < batch[2]) & (k < WIDTH - step * SPAN)
        rows = gl.reshape(gl.load(inputs + step * SPAN, held, 0.0), P.k_warps, BM, 4, 4, 2, 2, 2)
        if P.interleaved:
            rows = gl.permute(rows, (0, 1, 3, 2, 4, 5, 6))
        rows = gl.permute(rows, (0, 5, 3, 2, 6, 1, 4))
        halves = gl.split(gl.reshape(rows, P.k_warps, 64, BM, 2))
        later += (_fetch(places, gl.minimum(step + 1 + len(later), stop - 1), K, D),)
        for half in gl.static_range(2):
            weights = _decoded_half(fetched[0], _factors(fetched, D), half, x.dtype.element_ty, D)
            weights = gl.convert_layout(weights, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
            own = gl.convert_layout(halves[half], gl.DotOperandLayout(1, SUMS, 2), assert_trivial=True)
            sums = mma_v2(weights, own, sums)
        fetched, later = later[0], later[1:]  # type: ignore[misc]
    return _in_order(summed_over_warps(sums), ACROSS, D)


@gluon.jit
def _copy_step(buffers, inputs, live, step, stop):
    for half in gl.static_range(2):
        buffer = buffers.index(step % (buffers.shape[0] // 2) * 2 + half)
        async_copy.async_copy_global_to_shared(
            buffer, inputs + (step * STEP + half * 64), live & (step < stop)
        )
    async_copy.commit_group()


@gluon.jit
def _packed_half(words, factors, HALF: gl.constexpr, TYPE: gl.constexpr, D: gl.constexpr):
    weights = _decoded_half(words, factors, HALF, TYPE, D)
    return packed(gl.reshape(weights, weights.shape[1], 64))


@gluon.jit
def many_rows(
    x, batch, matrix, start, stop, C: gl.constexpr, D: gl.constexpr, P: gl.constexpr, BM: gl.constexpr
):
    """Multiplies by `wgmma`, half a step while the next half is decoded. `x` is interleaved and padded."""
    K: gl.constexpr = P.inputs
    TYPE: gl.constexpr = x.dtype.element_ty
    SUMS: gl.constexpr = wgmma_sums(BM, gl.num_warps())
    INPUTS: gl.constexpr = by_rows(64, 8, gl.num_warps())
    places = _places(matrix, C, P)
    fetched, following = _fetch(places, start, K, D), _fetch(places, start + 1, K, D)
    m = along(0, BM, INPUTS, 2)
    inputs = (
        x
        + (batch_rows(batch, m) // P.sharing).to(gl.int64) * ((K + STEP - 1) // STEP * STEP)
        + along(1, 64, INPUTS, 2)
    )
    buffers = gl.allocate_shared_memory(TYPE, [2 * P.buffers, BM, 64], gl.NVMMASharedLayout(128, 16))
    for i in gl.static_range(P.buffers - 1):
        _copy_step(buffers, inputs, m < batch[2], start + i, stop)
    sums, words = (
        gl.zeros((P.width, BM), gl.float32, SUMS),
        _packed_half(fetched[0], _factors(fetched, D), 0, TYPE, D),
    )
    for step in range(start, stop):
        async_copy.wait_group(P.buffers - 2)
        _copy_step(buffers, inputs, m < batch[2], step + P.buffers - 1, stop)
        first, second = buffers.index(step % P.buffers * 2), buffers.index(step % P.buffers * 2 + 1)
        running = warpgroup_mma(left_operand(words, TYPE, SUMS), first.permute((1, 0)), sums, is_async=True)
        words = _packed_half(fetched[0], _factors(fetched, D), 1, TYPE, D)
        running = warpgroup_mma(
            left_operand(words, TYPE, SUMS), second.permute((1, 0)), running, is_async=True
        )
        fetched, following = following, _fetch(places, gl.minimum(step + 2, stop - 1), K, D)
        # A product reads its weights as it goes. The next ones need these scales, and so follow the wait.
        low, high = _factors(fetched, D)
        steps = warpgroup_mma_wait(1, [low[0], high[0]])
        words = _packed_half(
            fetched[0], ((steps[0], low[1], low[2]), (steps[1], high[1], high[2])), 0, TYPE, D
        )
        sums = warpgroup_mma_wait(0, [running])
    async_copy.wait_group(0)
    return _in_order(sums, gl.num_warps(), D)
