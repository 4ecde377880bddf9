"""Flash attention for runs of rows, in which one warpgroup copies pages while two others multiply.

A program has 128 rows of one head, and takes them a sequence at a time. Each multiplying warpgroup has 64 of
the rows. It computes the softmax of one tile of keys while the products of the neighbouring tiles run.

Tiles of keys pass through a ring of buffers in shared memory, from the newest tile to the oldest. They are
copied by `cp.async` and not by TMA, since that writes zeros in place of unused slots, which may hold NaN.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..attention import FLOOR, LOG2_E, key_offsets, kv_scales, own_pages, query_heads
from ..rows import FIRST_PAGE, POSITION, ROW_FIELDS
from .layouts import along, by_rows, tile_pointers, wgmma_sums
from .operands import left_operand, packed, widened
from .ring import REGISTERS, await_empty, await_full, new_ring, release

ROWS = gl.constexpr(128)


@gluon.jit
def _next_run(rows, cursor, stop, S: gl.constexpr, BN: gl.constexpr):
    """The rows from `cursor` that share a sequence: where they end, their positions and their tiles of keys.

    A run of padding rows gets one tile, of which nothing is read.
    """
    m = cursor + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [4], [0]))
    read = rows + gl.minimum(m, stop - 1) * ROW_FIELDS
    first, first_page = (
        gl.load(rows + cursor * ROW_FIELDS + POSITION),
        gl.load(rows + cursor * ROW_FIELDS + FIRST_PAGE),
    )
    padding = gl.load(read + POSITION) < 0
    differs = gl.where(first < 0, ~padding, padding | (gl.load(read + FIRST_PAGE) != first_page))
    run_end = gl.minimum(gl.min(gl.where(differs, m, stop), 0), stop)
    end = gl.where(first < 0, 0, first + run_end - cursor)
    oldest = gl.maximum(first + 1 - S.window, 0) // BN if S.window > 0 else 0
    newest = gl.maximum(end - 1, 0) // BN
    return run_end, first, end, first_page, newest, newest + 1 - oldest


@gluon.jit
def _page_ids(table, base, end, S: gl.constexpr, BN: gl.constexpr, PIECE: gl.constexpr):
    """A tile of keys is made of pieces that each lie in one page."""
    ids = ()
    for i in gl.static_range(BN // PIECE):
        start = base + i * PIECE
        ids += (gl.load(table + start // S.page_size * S.page_parts, (start >= 0) & (start < end), 0),)
    return ids


@gluon.jit
def _piece(source, page, start, VALUES: gl.constexpr, S: gl.constexpr, PIECE: gl.constexpr):
    """Points to a piece's keys or values, and says which are held. fp8 codes come eight at a time."""
    cache, layer, kv_head, first, end = source
    EACH: gl.constexpr = 8 if cache.dtype.element_ty.is_fp8() else 1
    LAYOUT: gl.constexpr = by_rows(S.head_dim // EACH, 8 // EACH, 4)
    t = along(0, PIECE, LAYOUT, 2)
    vectors = cache + key_offsets(page, start, layer, kv_head + VALUES * S.kv_heads, S)
    if EACH > 1:
        vectors = vectors.to(gl.pointer_type(gl.int64))
    held = t < end - start
    if S.window > 0:
        held &= t > first - S.window - start
    return tile_pointers(vectors, PIECE, S.head_dim // EACH, S.head_dim // EACH, 8 // EACH), held


@gluon.jit
def _copy(ring, turn, source, ids, base, VALUES: gl.constexpr, S: gl.constexpr):
    tile, full = await_empty(ring, turn)
    PIECE: gl.constexpr = tile.shape[0] // len(ids)
    for i in gl.static_range(len(ids)):
        pointers, held = _piece(source, ids[i], base + i * PIECE, VALUES, S, PIECE)
        async_copy.async_copy_global_to_shared(tile.slice(i * PIECE, PIECE), pointers, held)
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _load_codes(source, ids, base, VALUES: gl.constexpr, S: gl.constexpr, PIECE: gl.constexpr):
    codes = ()
    for i in gl.static_range(len(ids)):
        pointers, held = _piece(source, ids[i], base + i * PIECE, VALUES, S, PIECE)
        codes += (gl.load(pointers, held, 0),)
    return codes


@gluon.jit
def _store_widened(ring, turn, codes):
    tile, full = await_empty(ring, turn)
    PIECE: gl.constexpr = tile.shape[0] // len(codes)
    for i in gl.static_range(len(codes)):
        words = gl.join(codes[i].to(gl.int32), (codes[i] >> 32).to(gl.int32))
        tile.slice(i * PIECE, PIECE).store(gl.reshape(widened(words, gl.float16), PIECE, tile.shape[1]))
    fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(full)


@gluon.jit
def _copy_pages(rows, pages, cache, rings, span, layer, S: gl.constexpr, PIECE: gl.constexpr):
    """Fills both rings. An fp8 cache is widened in registers, while its next codes are on their way."""
    keys, values = rings
    head, cursor, stop = span
    BN: gl.constexpr = keys[0].shape[1]
    WIDENS: gl.constexpr = cache.dtype.element_ty.is_fp8()
    kv_head, turn = head // (S.heads // S.kv_heads), 0
    pages, layer = own_pages(pages, layer, S)
    while cursor < stop:
        cursor, first, end, first_page, newest, count = _next_run(rows, cursor, stop, S, BN)
        source = cache, layer, kv_head, first, end
        ids = _page_ids(pages + first_page, newest * BN, end, S, BN, PIECE)
        if WIDENS:
            key_codes = _load_codes(source, ids, newest * BN, 0, S, PIECE)
        for i in range(count):
            base = (newest - i) * BN
            next_ids = _page_ids(pages + first_page, base - BN, end, S, BN, PIECE)
            if WIDENS:
                value_codes = _load_codes(source, ids, base, 1, S, PIECE)
                _store_widened(keys, turn, key_codes)
                key_codes = _load_codes(source, next_ids, gl.maximum(base - BN, 0), 0, S, PIECE)
                _store_widened(values, turn, value_codes)
            else:
                _copy(keys, turn, source, ids, base, 0, S)
                _copy(values, turn, source, ids, base, 1, S)
            ids = next_ids
            turn += 1


@gluon.jit
def _masked(scores, positions, base, S: gl.constexpr):
    back = (
        positions[:, None]
        - base
        - gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    )
    visible = (back >= 0) & (back < S.window) if S.window > 0 else back >= 0
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def _softmax(scores, best, total):
    """Gives the tile's weights, what earlier sums must be multiplied by, and the new `best` and `total`."""
    new_best = gl.maximum(best, gl.max(scores, 1))
    weights, fade = gl.exp2(scores - new_best[:, None]), gl.exp2(best - new_best)
    return weights, fade, new_best, total * fade + gl.sum(weights, 1)


@gluon.jit
def _fold(
    state, q, keys, values, positions, turn, newest, start, stop, S: gl.constexpr, MASKED: gl.constexpr
):
    """Takes a run's tiles `start` to `stop`. The `weights` in `state` still await their tile of values."""
    weights, acc, best, total = state
    BN: gl.constexpr = keys[0].shape[1]
    for i in range(start, stop):
        rounded = left_operand(weights, q.dtype, wgmma_sums(S.head_dim))
        k = await_full(keys, turn + i).permute((1, 0))
        scores = warpgroup_mma(
            q, k, gl.zeros((64, BN), gl.float32, wgmma_sums(BN)), use_acc=False, is_async=True
        )
        sums = warpgroup_mma(rounded, await_full(values, turn + i - 1), acc, is_async=True)
        scores = warpgroup_mma_wait(1, [scores])
        release(keys, turn + i)
        if MASKED:
            scores = _masked(scores, positions, (newest - i) * BN, S)
        scores, fade, best, total = _softmax(scores, best, total)
        # The product reads its weights as it goes, so the next ones must be made after this wait.
        acc, scores = warpgroup_mma_wait(0, [sums, scores])
        weights = packed(scores.to(q.dtype))
        release(values, turn + i - 1)
        acc *= gl.convert_layout(fade, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    return weights, acc, best, total


@gluon.jit
def _attend(tensors, q, rings, span, top, S: gl.constexpr):
    """Computes the 64 rows from `top`."""
    queries, qkv, rows, sinks, kv_scale, out = tensors
    keys, values = rings
    head, cursor, stop = span
    BN: gl.constexpr = keys[0].shape[1]
    D: gl.constexpr = S.head_dim
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, wgmma_sums(BN))
    m = top + gl.arange(0, 64, gl.SliceLayout(1, by_rows(D, 8, 4)))[:, None]
    d = gl.arange(0, D, gl.SliceLayout(0, by_rows(D, 8, 4)))[None, :]
    q.store(gl.load(queries + (gl.minimum(m, stop - 1).to(gl.int64) * S.heads + head) * D + d))
    fence_async_shared()
    turn = 0
    while cursor < stop:
        run_end, first, end, _, newest, count = _next_run(rows, cursor, stop, S, BN)
        positions = first - cursor + top + gl.arange(0, 64, EACH_ROW)
        best, total = gl.full((64,), FLOOR, gl.float32, EACH_ROW), gl.zeros((64,), gl.float32, EACH_ROW)
        if sinks is not None:
            best, total = total + gl.load(sinks + head).to(gl.float32) * LOG2_E, total + 1

        k = await_full(keys, turn).permute((1, 0))
        scores = warpgroup_mma(q, k, gl.zeros((64, BN), gl.float32, wgmma_sums(BN)), use_acc=False)
        release(keys, turn)
        weights, _fade, best, total = _softmax(_masked(scores, positions, newest * BN, S), best, total)
        state = packed(weights.to(q.dtype)), gl.zeros((64, D), gl.float32, wgmma_sums(D)), best, total

        # Only the tiles on the diagonal and at the window's edge need a mask.
        clear = gl.minimum(gl.maximum(newest + 1 - (first + 1) // BN, 1), count)
        edge = count
        if S.window > 0:
            edge = gl.maximum(
                gl.minimum(newest + 1 - gl.cdiv(gl.maximum(end - S.window, 0), BN), count), clear
            )
        state = _fold(state, q, keys, values, positions, turn, newest, 1, clear, S, True)
        state = _fold(state, q, keys, values, positions, turn, newest, clear, edge, S, False)
        if S.window > 0:
            state = _fold(state, q, keys, values, positions, turn, newest, edge, count, S, True)
        turn += count
        acc = warpgroup_mma(
            left_operand(state[0], q.dtype, wgmma_sums(D)), await_full(values, turn - 1), state[1]
        )
        release(values, turn - 1)

        factor = kv_scales(kv_scale, S)[1] / gl.maximum(state[3], 1e-30)
        acc *= gl.convert_layout(factor, gl.SliceLayout(1, wgmma_sums(D)), assert_trivial=True)[:, None]
        result, own = (
            gl.convert_layout(acc.to(out.dtype.element_ty), by_rows(D, 8, 4)),
            (m >= cursor) & (m < run_end),
        )
        if S.query_slots > S.heads:
            gates = gl.load(query_heads(qkv, m, head, S) + D + d, own, 0.0).to(gl.float32)
            result = result.to(gl.float32) / (1 + gl.exp(-gates))
        gl.store(out + (m.to(gl.int64) * S.heads + head) * D + d, result, own)
        cursor = run_end


@gluon.jit
def prefill(
    queries, qkv, rows, pages, sinks, kv_scale, cache, out, layer, first_row, row_count,
    S: gl.constexpr, BN: gl.constexpr, PIECE: gl.constexpr,
    BUFFERS: gl.constexpr, COPY_REGISTERS: gl.constexpr,
):  # fmt: skip
    """Late rows have the most keys, so they go first. `queries` come from `attention.prepare_queries`."""
    head, start = gl.program_id(0), first_row + (gl.num_programs(1) - 1 - gl.program_id(1)) * ROWS
    stop = gl.minimum(start + ROWS, row_count)
    TYPE: gl.constexpr = queries.dtype.element_ty
    ARRIVALS: gl.constexpr = 1 if cache.dtype.element_ty.is_fp8() else 128
    q = gl.allocate_shared_memory(TYPE, [2, 64, S.head_dim], gl.NVMMASharedLayout(128, 16))
    keys, values = (
        new_ring(TYPE, (BUFFERS, BN, S.head_dim), ARRIVALS),
        new_ring(TYPE, (BUFFERS, BN, S.head_dim), ARRIVALS),
    )
    tensors, rings, span = (queries, qkv, rows, sinks, kv_scale, out), (keys, values), (head, start, stop)
    gl.warp_specialize(
        [
            (_attend, (tensors, q.index(0), rings, span, start, S)),
            (_attend, (tensors, q.index(1), rings, span, start + 64, S)),
            (_copy_pages, (rows, pages, cache, rings, span, layer, S, PIECE)),
        ],
        [4, 4],
        [(REGISTERS - COPY_REGISTERS) // 2, COPY_REGISTERS],
    )
