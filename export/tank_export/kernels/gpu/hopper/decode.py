"""Attention for single rows, in which keys and values go from memory straight to registers.

Each warp takes tiles of keys in turn, with a softmax of its own, and the warps' sums are merged at the end.
Keys and values are the left operands of `mma`, so only the heads are padded, and only to 8. A thread reads 16
adjacent bytes of a value. So the tensor cores see its elements in another order, which is undone at the end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from ..attention import FLOOR, key_offsets, own_rows, store_split, take_split
from ..numbers import READ_ONCE
from .layouts import along, by_rows, mma_sums
from .operands import unpacked, widened


@gluon.constexpr_function
def _bases(axis, first, stop):
    return [[2**i * (axis == each) for each in range(3)] for i in range(32) if first <= 2**i < stop]


@gluon.constexpr_function
def _words(warps, keys, width, values):
    """The layout of a tile's `[warps, keys, width]` words, in which each thread has what `mma` asks of it."""
    if values:
        each = min(4, width // 8)
        registers = _bases(2, 1, each) + _bases(2, 8 * each, width) + _bases(1, 1, 2) + _bases(1, 8, keys)
        lanes = _bases(1, 2, 8) + _bases(2, each, 8 * each)
    else:
        registers = _bases(2, 1, 4) + _bases(2, 16, width) + _bases(1, 8, keys)
        lanes = _bases(2, 4, 16) + _bases(1, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, _bases(0, 1, warps), [], [warps, keys, width])


@gluon.jit
def _held(t, span, S: gl.constexpr):
    position, end = span
    return (t < end) & (t > position - S.window) if S.window > 0 else t < end


@gluon.jit
def _pages(table, base, end, S: gl.constexpr, BN: gl.constexpr, LAYOUT: gl.constexpr):
    """The page of each warp's tile."""
    first = base + along(0, gl.num_warps(), LAYOUT, 3) * BN
    return gl.load(table + first // S.page_size * S.page_parts, first < end, 0)


@gluon.jit
def _fetch(source, pages, base, span, S: gl.constexpr, BN: gl.constexpr, VALUES: gl.constexpr):
    """Starts to load keys or values, as words. Unused slots may hold NaN, so they are not read."""
    cache, layer, kv_head = source
    LAYOUT: gl.constexpr = pages.type.layout
    WIDTH: gl.constexpr = S.head_dim * cache.dtype.element_ty.primitive_bitwidth // 32
    first, t = base + along(0, gl.num_warps(), LAYOUT, 3) * BN, along(1, BN, LAYOUT, 3)
    tile = cache + key_offsets(pages, first, layer, kv_head + VALUES * S.kv_heads, S)
    words = tile.to(gl.pointer_type(gl.int32)) + (t * WIDTH + along(2, WIDTH, LAYOUT, 3))
    return gl.load(words, _held(first + t, span, S), 0, eviction_policy=READ_ONCE)


@gluon.jit
def _elements(words, TYPE: gl.constexpr, S: gl.constexpr):
    elements = widened(words, TYPE) if 4 * words.shape[2] == S.head_dim else unpacked(words, TYPE)
    return gl.reshape(elements, words.shape[0], words.shape[1], S.head_dim)


@gluon.jit
def _merged(sums, best, total, EACH: gl.constexpr, LAYOUT: gl.constexpr):
    """Joins the warps' softmaxes. Returns `[heads, head_dim]` sums, and each head's `best` and `total`."""
    WARPS: gl.constexpr = sums.shape[0]
    D: gl.constexpr = sums.shape[1]
    GROUP: gl.constexpr = sums.shape[2]
    sums = gl.permute(gl.reshape(sums, WARPS, D // (8 * EACH), EACH, 8, GROUP), (0, 4, 1, 3, 2))
    ALL: gl.constexpr = gl.BlockedLayout([WARPS, 1, 4], [1, 32 // (D // 4), D // 4], [1, WARPS, 1], [2, 1, 0])
    sums = gl.convert_layout(gl.reshape(sums, WARPS, GROUP, D), ALL)
    best, total = gl.split(gl.convert_layout(gl.join(best, total), _pairs_of(ALL)))
    best = gl.convert_layout(best, gl.SliceLayout(2, ALL), assert_trivial=True)
    total = gl.convert_layout(total, gl.SliceLayout(2, ALL), assert_trivial=True)
    overall = gl.max(best, 0, keep_dims=True)
    fade = gl.exp2(best - overall)
    EACH_HEAD: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    return (
        gl.convert_layout(gl.sum(sums * fade[:, :, None], 0), LAYOUT, assert_trivial=True),
        gl.convert_layout(gl.max(best, 0), EACH_HEAD, assert_trivial=True),
        gl.convert_layout(gl.sum(total * fade, 0), EACH_HEAD, assert_trivial=True),
    )


@gluon.constexpr_function
def _pairs_of(layout):
    return gl.BlockedLayout(
        [layout.size_per_thread[0], 1, 2], layout.threads_per_warp, layout.warps_per_cta, [2, 1, 0]
    )


@gluon.jit
def _attend(
    tensors, results, layer, stored, row, stop,
    S: gl.constexpr, ROWS: gl.constexpr, GROUP: gl.constexpr, BN: gl.constexpr,
):  # fmt: skip
    """Attends for the run that starts at `row`, and returns the row after it."""
    qkv, kv_scale, cache = tensors[0], tensors[6], tensors[7]
    sinks, partials, out = results
    WARPS: gl.constexpr = gl.num_warps()
    D: gl.constexpr = S.head_dim
    BITS: gl.constexpr = cache.dtype.element_ty.primitive_bitwidth
    SUMS: gl.constexpr = mma_sums(WARPS)
    HEADS: gl.constexpr = by_rows(D, 4, WARPS)
    KEYS: gl.constexpr = _words(WARPS, BN, D * BITS // 32, False)
    VALUES: gl.constexpr = _words(WARPS, BN, D * BITS // 32, True)
    #: How many adjacent elements of a key, and of a value, one thread has.
    KEY_RUN: gl.constexpr = 128 // BITS
    VALUE_RUN: gl.constexpr = min(KEY_RUN, D // 8)
    STEP: gl.constexpr = WARPS * BN
    member, d = along(0, GROUP, HEADS, 2), along(1, D, HEADS, 2)
    q, owners, count, position, start, end, table, layer = take_split(
        tensors, layer, stored, row, stop, member, d, S, ROWS, BN, STEP
    )
    source, span = (cache, layer, gl.program_id(1)), (position, end)
    keys = _fetch(source, _pages(table, start, end, S, BN, KEYS), start, span, S, BN, 0)
    values = _fetch(source, _pages(table, start, end, S, BN, VALUES), start, span, S, BN, 1)
    following = _pages(table, start + STEP, end, S, BN, KEYS)

    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, KEY_RUN)
    q = gl.convert_layout(gl.permute(q, (1, 0)), gl.SliceLayout(0, RIGHT))
    q, _ = gl.broadcast(q[None, :, :], along(0, WARPS, RIGHT, 3))
    best = gl.full((WARPS, GROUP), FLOOR, gl.float32, gl.SliceLayout(1, SUMS))
    totals, sums = (
        gl.zeros((WARPS, BN, GROUP), gl.float32, SUMS),
        gl.zeros((WARPS, D, GROUP), gl.float32, SUMS),
    )
    if ROWS > 1:
        own = position + gl.minimum(along(2, GROUP, SUMS, 3) // (S.heads // S.kv_heads), count - 1)
        seen = own, gl.minimum(own + 1, end)
    else:
        seen = span
    for base in range(start, end, STEP):
        left = gl.convert_layout(_elements(keys, q.dtype, S), gl.DotOperandLayout(0, SUMS, KEY_RUN), True)
        scores = mma_v2(left, q, gl.zeros_like(totals))
        keys = _fetch(source, following, base + STEP, span, S, BN, 0)
        t = base + along(0, WARPS, SUMS, 3) * BN + along(1, BN, SUMS, 3)
        scores = gl.where(_held(t, seen, S), scores, float("-inf"))
        new_best = gl.maximum(best, gl.max(scores, 1))
        weights, fade = gl.exp2(scores - new_best[:, None, :]), gl.exp2(best - new_best)[:, None, :]
        best, totals = new_best, totals * fade + weights

        left = gl.reshape(_elements(values, q.dtype, S), WARPS, BN, D // (8 * VALUE_RUN), 8, VALUE_RUN)
        left = gl.reshape(gl.permute(left, (0, 2, 4, 3, 1)), WARPS, D, BN)
        left = gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
        sums = mma_v2(
            left, gl.convert_layout(weights.to(q.dtype), gl.DotOperandLayout(1, SUMS, 2)), sums * fade
        )
        values = _fetch(source, gl.convert_layout(following, VALUES, True), base + STEP, span, S, BN, 1)
        following = _pages(table, base + 2 * STEP, end, S, BN, KEYS)

    sums, best, total = _merged(sums, best, gl.sum(totals, 1), VALUE_RUN, HEADS)
    store_split(sums, best[:, None], total[:, None], owners, qkv, sinks, kv_scale, partials, out, d, S)
    return row + count


@gluon.jit
def decode(
    qkv, rope, rows, pages, q_norm, k_norm, sinks, kv_scale, cache, partials, out, layer, stored, row_count,
    S: gl.constexpr, ROWS: gl.constexpr, GROUP: gl.constexpr, BN: gl.constexpr,
):  # fmt: skip
    """As `attention.decode`. `BN` is the keys of one warp's tile, which lie in one page."""
    tensors, results = (qkv, rope, rows, pages, q_norm, k_norm, kv_scale, cache), (sinks, partials, out)
    row, stop = own_rows(row_count, ROWS)
    left = True
    while left:
        row = _attend(tensors, results, layer, stored, row, stop, S, ROWS, GROUP, BN)
        left = (row < stop) & (ROWS > 1)
