"""Flash attention for runs of rows, in which one warpgroup copies pages while two others multiply.

A program has 128 rows of one head, and takes them a sequence at a time. Each multiplying warpgroup has 64 of
the rows. It computes the softmax of one tile of keys while the products of the neighbouring tiles run. Sums
for a head of 512 do not fit its registers, so then both have the same 64 rows, and half of the columns each.

Tiles of keys pass through a ring of buffers in shared memory, from the newest tile to the oldest. They are
copied by `cp.async` and not by TMA, since that writes zeros in place of unused slots, which may hold NaN.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..attention import FLOOR, LOG2_E, key_offsets, kv_scales, own_pages, query_heads
from ..rows import EXTENT, ROW_FIELDS
from .flash import masked, next_run, page_ids, softmax, times
from .layouts import along, by_rows, tile_pointers, wgmma_sums
from .operands import left_operand, packed, widened_rows
from .ring import REGISTERS, await_empty, await_full, new_ring, publish, release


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
        tile.slice(i * PIECE, PIECE).store(widened_rows(codes[i]))
    publish(full)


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
        cursor, first, end, first_page, newest, count = next_run(
            rows, cursor, stop, S.window, BN, S.sees_ahead
        )
        source = cache, layer, kv_head, first, end
        ids = page_ids(pages + first_page, newest * BN, end, S.page_size, S.page_parts, BN, PIECE)
        if WIDENS:
            key_codes = _load_codes(source, ids, newest * BN, 0, S, PIECE)
        for i in range(count):
            base = (newest - i) * BN
            next_ids = page_ids(pages + first_page, base - BN, end, S.page_size, S.page_parts, BN, PIECE)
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
def _scores(q, keys, turn):
    """Starts the product of the queries with a tile of keys."""
    k = await_full(keys, turn).permute((1, 0))
    BN: gl.constexpr = k.shape[1]
    nothing = gl.zeros((64, BN), gl.float32, wgmma_sums(BN))
    return warpgroup_mma(q, k, nothing, use_acc=False, is_async=True)


@gluon.jit
def _add_values(weights, acc, values, turn, LEFT: gl.constexpr):
    """Starts to add the product of packed `weights` with a tile's values from the column `LEFT`."""
    v = await_full(values, turn).slice(LEFT, acc.shape[1], 1)
    SUMS: gl.constexpr = acc.type.layout
    return warpgroup_mma(left_operand(weights, v.dtype, SUMS), v, acc, is_async=True)


@gluon.jit
def _fold(state, run, start, stop, S: gl.constexpr, LEFT: gl.constexpr, MASKED: gl.constexpr):
    """Takes a run's tiles `start` to `stop`. The `weights` in `state` still await their tile of values."""
    weights, acc, best, total = state
    q, keys, values, positions, ahead, turn, newest = run
    for i in range(start, stop):
        scores = _scores(q, keys, turn + i)
        sums = _add_values(weights, acc, values, turn + i - 1, LEFT)
        scores = warpgroup_mma_wait(1, [scores])
        release(keys, turn + i)
        if MASKED:
            scores = masked(scores, positions, (newest - i) * scores.shape[1], S.window, ahead)
        scores, fade, best, total = softmax(scores, best, total)
        # The product reads its weights as it goes, so the next ones must be made after this wait.
        acc, scores = warpgroup_mma_wait(0, [sums, scores])
        weights = packed(scores.to(q.dtype))
        release(values, turn + i - 1)
        acc = times(acc, fade)
    return weights, acc, best, total


@gluon.jit
def _attend(tensors, q, rings, span, top, S: gl.constexpr, LEFT: gl.constexpr):
    """Computes the 64 rows from `top`, and of a wide head only the 256 columns from `LEFT`."""
    queries, qkv, rows, sinks, kv_scale, out = tensors
    keys, values = rings
    head, cursor, stop = span
    BN: gl.constexpr = keys[0].shape[1]
    D: gl.constexpr = S.head_dim
    WIDTH: gl.constexpr = min(D, 256)
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, wgmma_sums(BN))
    LAYOUT: gl.constexpr = by_rows(WIDTH, 8, 4)
    m, d = top + along(0, 64, LAYOUT, 2), along(1, WIDTH, LAYOUT, 2)
    at = (gl.minimum(m, stop - 1).to(gl.int64) * S.heads + head) * D + d
    for left in gl.static_range(0, D, WIDTH):
        q.slice(left, WIDTH, 1).store(gl.load(queries + at + left))
    fence_async_shared()
    turn = 0
    while cursor < stop:
        run_end, first, end, _, newest, count = next_run(rows, cursor, stop, S.window, BN, S.sees_ahead)
        positions = first - cursor + top + gl.arange(0, 64, EACH_ROW)
        ahead, shared = 0, first + 1
        if S.sees_ahead:
            read = gl.minimum(top + gl.arange(0, 64, EACH_ROW), stop - 1)
            ahead = (gl.load(rows + read * ROW_FIELDS + EXTENT) - 1 - positions)[:, None]
            shared = gl.load(rows + cursor * ROW_FIELDS + EXTENT)
        best, total = gl.full((64,), FLOOR, gl.float32, EACH_ROW), gl.zeros((64,), gl.float32, EACH_ROW)
        if sinks is not None:
            best, total = total + gl.load(sinks + head).to(gl.float32) * LOG2_E, total + 1

        scores = warpgroup_mma_wait(0, [_scores(q, keys, turn)])
        release(keys, turn)
        scores = masked(scores, positions, newest * BN, S.window, ahead)
        weights, _fade, best, total = softmax(scores, best, total)
        state = packed(weights.to(q.dtype)), gl.zeros((64, WIDTH), gl.float32, wgmma_sums(WIDTH)), best, total

        # Only the tiles on the diagonal and at the window's edge need a mask.
        clear, edge = gl.minimum(gl.maximum(newest + 1 - shared // BN, 1), count), count
        if S.window > 0:
            edge = newest + 1 - gl.cdiv(gl.maximum(end - S.window, 0), BN)
            edge = gl.maximum(gl.minimum(edge, count), clear)
        run = q, keys, values, positions, ahead, turn, newest
        state = _fold(state, run, 1, clear, S, LEFT, True)
        state = _fold(state, run, clear, edge, S, LEFT, False)
        if S.window > 0:
            state = _fold(state, run, edge, count, S, LEFT, True)
        turn += count
        acc = warpgroup_mma_wait(0, [_add_values(state[0], state[1], values, turn - 1, LEFT)])
        release(values, turn - 1)

        acc = times(acc, kv_scales(kv_scale, S)[1] / gl.maximum(state[3], 1e-30))
        result, own = gl.convert_layout(acc.to(out.dtype.element_ty), LAYOUT), (m >= cursor) & (m < run_end)
        if S.query_slots > S.heads:
            gates = gl.load(query_heads(qkv, m, head, S) + D + LEFT + d, own, 0.0).to(gl.float32)
            result = result.to(gl.float32) / (1 + gl.exp(-gates))
        gl.store(out + (m.to(gl.int64) * S.heads + head) * D + LEFT + d, result, own)
        cursor = run_end


@gluon.jit
def prefill(
    queries, qkv, rows, pages, sinks, kv_scale, cache, out, layer, first_row, row_count,
    S: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr, PIECE: gl.constexpr,
    BUFFERS: gl.constexpr, COPY_REGISTERS: gl.constexpr,
):  # fmt: skip
    """Late rows have the most keys, so they go first. `queries` come from `attention.prepare_queries`."""
    head, start = gl.program_id(0), first_row + (gl.num_programs(1) - 1 - gl.program_id(1)) * BM
    span = head, start, gl.minimum(start + BM, row_count)
    TYPE: gl.constexpr = queries.dtype.element_ty
    ARRIVALS: gl.constexpr = 1 if cache.dtype.element_ty.is_fp8() else 128
    q = gl.allocate_shared_memory(TYPE, [BM // 64, 64, S.head_dim], gl.NVMMASharedLayout(128, 16))
    keys = new_ring(TYPE, (BUFFERS, BN, S.head_dim), ARRIVALS)
    rings = keys, new_ring(TYPE, (BUFFERS, BN, S.head_dim), ARRIVALS)
    tensors = queries, qkv, rows, sinks, kv_scale, out
    LEFT: gl.constexpr = max(0, S.head_dim - 256)
    gl.warp_specialize(
        [
            (_attend, (tensors, q.index(0), rings, span, start, S, 0)),
            (_attend, (tensors, q.index(BM // 64 - 1), rings, span, start + BM - 64, S, LEFT)),
            (_copy_pages, (rows, pages, cache, rings, span, layer, S, PIECE)),
        ],
        [4, 4],
        [(REGISTERS - COPY_REGISTERS) // 2, COPY_REGISTERS],
    )
