"""Flash attention for runs of rows, in which one warpgroup copies pages while two others multiply.

A program stays on its processor, and takes tiles of 128 rows of one head in turn, a sequence at a time. The
copying warpgroup finds those runs, and is already at the next while the others finish one. Each of the others
has 64 of the rows, and computes its softmax while the other's products run. Sums for a head of 512 do not fit
their registers, so then both have the same 64 rows, and half of the columns each.

Where `S.paired`, two programs take neighbouring heads of one KV head, and share their whole tiles of keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from ..attention import FLOOR, kv_scales, own_pages, query_heads
from ..numbers import LOG2_E
from ..rows import EXTENT, ROW_FIELDS
from . import kv_ring, tma
from .flash import faded, masked, next_run, softmax, times
from .kv_ring import KEYS, VALUES
from .layouts import along, by_rows, tile_pointers, wgmma_sums
from .pages import copy_run, start_run
from .products import own_items
from .ring import REGISTERS, await_empty, new_notes, read_note, release, write_note
from .whole_tiles import copy_whole, describe
from .widening import long_prompt


@gluon.jit
def _copy_queries(q, queries, head, top, stop, S: gl.constexpr):
    for group in gl.static_range(gl.constexpr(q.shape[0])):
        corner = queries + ((top + 64 * group).to(gl.int64) * S.heads + head) * S.head_dim
        pointers = tile_pointers(corner, 64, S.head_dim, S.heads * S.head_dim, 8)
        inside = along(0, 64, pointers.type.layout, 2) < stop - top - 64 * group
        async_copy.async_copy_global_to_shared(q.index(group), pointers, inside)


@gluon.jit
def _lead(tensors, q, notes, tiles, span, layer, S: gl.constexpr, PIECE: gl.constexpr):
    """Finds the program's runs, announces each with its queries, and copies its keys and values.

    An item is one head of a tile of rows, for one split of the keys.
    """
    queries, rows, pages, cache, widened, descriptors = tensors
    first_row, row_count, splits, most_widened = span
    BM: gl.constexpr = 64 * q.shape[0]
    BN: gl.constexpr = tiles.shape[1]
    descriptor = descriptors + gl.program_id(0) * tma.DESCRIPTOR_BYTES
    if S.window == 0:
        describe(descriptor, cache, widened, tiles, S, PIECE)
    if S.paired:
        tma.meet_partner()
    pages, layer = own_pages(pages, layer, S)
    long_page, wide_tiles = long_prompt(rows, first_row, row_count, most_widened, BN)
    down, runs, turn = gl.cdiv(row_count - first_row, BM), 0, 0
    own, items, programs = own_items(down * S.heads * splits)
    for start in range(0, items, programs):
        # Late rows have the most keys. Going back and forth gives each program about as many in all.
        item = start + gl.where(start // programs % 2 == 0, own, programs - 1 - own)
        head, split = item % S.heads, item // S.heads % splits
        top = first_row + (down - 1 - item // S.heads // splits) * BM
        cursor, stop = top, gl.where(item < items, gl.minimum(top + BM, row_count), top)
        while cursor < stop:
            run_end, first, end, first_page, newest, count = next_run(
                rows, cursor, stop, S.window, BN, S.sees_ahead
            )
            skipped = split * count // splits
            count = (split + 1) * count // splits - skipped
            # A split that is left without keys gets the tile after the last, of which nothing is read.
            newest, count = gl.where(count > 0, newest - skipped, newest + 1), gl.maximum(count, 1)
            source = cache, pages + first_page, layer, head // (S.heads // S.kv_heads), first, end
            started = start_run(source, newest, S, BN, PIECE)
            note, full = await_empty(notes, runs)
            _copy_queries(q, queries, head, top, stop, S)
            async_copy.mbarrier_arrive(full)
            write_note(note, full, (count, newest, split * S.heads + head, top, cursor, run_end, first, end))
            # The newest tile has unused slots, and in a window so may any other.
            if S.window > 0:
                paged = count
            elif widened is None:
                paged = gl.minimum(count, 1)
            else:
                paged = newest + 1 - gl.where(first_page == long_page, wide_tiles, 0)
                paged = gl.minimum(gl.maximum(paged, 1), count)
            copy_run(source, started, paged, tiles, turn, S, PIECE)
            if paged < count:
                copy_whole(source, descriptor, newest - paged, count - paged, tiles, turn + paged, S, PIECE)
            cursor, runs, turn = run_end, runs + 1, turn + count
    # A run without tiles ends the work.
    note, full = await_empty(notes, runs)
    write_note(note, full, (0,))
    kv_ring.drain(tiles, turn)


@gluon.jit
def _scores(q, tiles, turn):
    """Starts the product of the queries with a tile of keys."""
    k = kv_ring.await_full(tiles, KEYS, turn).permute((1, 0))
    BN: gl.constexpr = k.shape[1]
    nothing = gl.zeros((64, BN), gl.float32, wgmma_sums(BN))
    return warpgroup_mma(q, k, nothing, use_acc=False, is_async=True)


@gluon.jit
def _add_values(weights, acc, fade, tiles, turn, LEFT: gl.constexpr):
    """Starts to add the product of `weights` with a tile's values from the column `LEFT`."""
    v = kv_ring.await_full(tiles, VALUES, turn).slice(LEFT, acc.shape[1], 1)
    return warpgroup_mma(weights, v, faded(acc, fade), is_async=True)


@gluon.jit
def _fold(q, tiles, turn, note, top, rows, sinks, S: gl.constexpr, LEFT: gl.constexpr):
    """Goes through a run's keys. Its last weights and their `fade` still await their tile of values."""
    count, newest, share, _, cursor, run_end, first, end = note
    BN: gl.constexpr = tiles.shape[1]
    SUMS: gl.constexpr = wgmma_sums(min(S.head_dim, 256))
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    m = top + gl.arange(0, 64, gl.SliceLayout(1, wgmma_sums(BN)))
    positions, ahead, shared = first - cursor + m, 0, first + 1
    if S.sees_ahead:
        ahead = (gl.load(rows + gl.minimum(m, run_end - 1) * ROW_FIELDS + EXTENT) - 1 - positions)[:, None]
        shared = gl.load(rows + cursor * ROW_FIELDS + EXTENT)
    best, total = gl.full((64,), FLOOR, gl.float32, m.type.layout), gl.zeros((64,), gl.float32, m.type.layout)
    if sinks is not None:
        # Only a head's first split has its sink.
        sink = gl.load(sinks + share % S.heads).to(gl.float32) * LOG2_E
        best, total = gl.where(share < S.heads, sink, best), gl.where(share < S.heads, 1.0, total)
    # Only the tiles on the diagonal and at the window's edge need a mask.
    clear, edge = newest + 1 - shared // BN, count
    if S.window > 0:
        edge = newest + 1 - gl.cdiv(gl.maximum(end - S.window, 0), BN)

    scores = warpgroup_mma_wait(0, [_scores(q, tiles, turn)])
    kv_ring.release(tiles, KEYS, turn, S)
    scores, fade, best, total = softmax(masked(scores, positions, newest * BN, S.window, ahead), best, total)
    weights = gl.convert_layout(scores.to(q.dtype), OPERAND, assert_trivial=True)
    acc = gl.zeros((64, min(S.head_dim, 256)), gl.float32, SUMS)
    for i in range(1, count):
        running = _scores(q, tiles, turn + i)
        sums = _add_values(weights, acc, fade, tiles, turn + i - 1, LEFT)
        scores = warpgroup_mma_wait(1, [running])
        kv_ring.release(tiles, KEYS, turn + i, S)
        if (i < clear) | (i >= edge):
            scores = masked(scores, positions, (newest - i) * BN, S.window, ahead)
        scores, fade, best, total = softmax(scores, best, total)
        # The product reads its weights as it goes, so the next ones must be made after this wait.
        acc, scores = warpgroup_mma_wait(0, [sums, scores])
        weights = gl.convert_layout(scores.to(q.dtype), OPERAND, assert_trivial=True)
        kv_ring.release(tiles, VALUES, turn + i - 1, S)
    return weights, acc, fade, best, total


@gluon.jit
def _gated(result, qkv, head, top, cursor, run_end, S: gl.constexpr, LEFT: gl.constexpr):
    """Applies the heads' gates if there are any. Also says which of the rows are the run's own."""
    m, d = top + along(0, 64, result.type.layout, 2), along(1, result.shape[1], result.type.layout, 2)
    own = (m >= cursor) & (m < run_end)
    if S.query_slots > S.heads:
        gates = gl.load(query_heads(qkv, m, head, S) + S.head_dim + LEFT + d, own, 0.0).to(gl.float32)
        result = result.to(gl.float32) / (1 + gl.exp(-gates))
    return result, own


@gluon.jit
def _store(result, logs, tensors, note, top, span, S: gl.constexpr, LEFT: gl.constexpr):
    """Stores the run's rows, or one split of them with the `logs` of their softmax's sums."""
    qkv, _, _, _, partials, out = tensors
    _, _, share, _, cursor, run_end, _, _ = note
    first_row, _, splits, _ = span
    split, head = share // S.heads, share % S.heads
    D: gl.constexpr = S.head_dim
    WIDTH: gl.constexpr = result.shape[1]
    SUMS: gl.constexpr = result.type.layout
    if splits == 1:
        whole = gl.convert_layout(result.to(out.dtype.element_ty), by_rows(WIDTH, 8, 4))
        whole, own = _gated(whole, qkv, head, top, cursor, run_end, S, LEFT)
        corner = out + ((top.to(gl.int64) * S.heads + head) * D + LEFT)
        gl.store(tile_pointers(corner, 64, WIDTH, S.heads * D, 8), whole, own)
    else:
        part, inside = _gated(result, qkv, head, top, cursor, run_end, S, LEFT)
        slots = ((top - first_row + along(0, 64, SUMS, 2)) * S.heads + head) * splits + split
        partial = partials + slots * (D + 16)
        gl.store(partial + LEFT + along(1, WIDTH, SUMS, 2), part, inside)
        gl.store(partial + D, gl.convert_layout(logs, gl.SliceLayout(1, SUMS), True)[:, None], inside)


@gluon.jit
def _attend(tensors, q, notes, tiles, span, S: gl.constexpr, GROUP: gl.constexpr):
    """Computes 64 rows of each run that is announced, and of a wide head only 256 columns."""
    _, rows, sinks, kv_scale, _, _ = tensors
    LEFT: gl.constexpr = GROUP * max(0, S.head_dim - 256)
    HALF: gl.constexpr = GROUP % q.shape[0]
    if S.paired:
        tma.meet_partner()
    runs, turn, v_scale = 0, 0, kv_scales(kv_scale, S)[1]
    note = read_note(notes, runs)
    while note[0] > 0:
        top = note[3] + 64 * HALF
        weights, acc, fade, best, total = _fold(q.index(HALF), tiles, turn, note, top, rows, sinks, S, LEFT)
        release(notes, runs)
        runs, turn = runs + 1, turn + note[0]
        acc = warpgroup_mma_wait(0, [_add_values(weights, acc, fade, tiles, turn - 1, LEFT)])
        kv_ring.release(tiles, VALUES, turn - 1, S)
        total = gl.maximum(total, 1e-30)
        _store(times(acc, v_scale / total), best + gl.log2(total), tensors, note, top, span, S, LEFT)
        note = read_note(notes, runs)


@gluon.jit
def prefill(
    queries, qkv, rows, pages, sinks, kv_scale, cache, widened, descriptors, partials, out,
    layer, first_row, row_count, splits, most_widened,
    S: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr, PIECE: gl.constexpr,
    BUFFERS: gl.constexpr, COPY_REGISTERS: gl.constexpr,
):  # fmt: skip
    """`queries` come from `attention.store`. With `splits` of the keys, `attention.combine` must follow."""
    TYPE: gl.constexpr = queries.dtype.element_ty
    q = gl.allocate_shared_memory(TYPE, [BM // 64, 64, S.head_dim], gl.NVMMASharedLayout(128, 16))
    tiles, notes = kv_ring.new_tiles(TYPE, BUFFERS, BN, S), new_notes()
    sources = queries, rows, pages, cache, widened, descriptors
    tensors = qkv, rows, sinks, kv_scale, partials, out
    span = first_row, row_count, splits, most_widened
    gl.warp_specialize(
        [
            (_attend, (tensors, q, notes, tiles, span, S, 0)),
            (_attend, (tensors, q, notes, tiles, span, S, 1)),
            (_lead, (sources, q, notes, tiles, span, layer, S, PIECE)),
        ],
        [4, 4],
        [(REGISTERS - COPY_REGISTERS) // 2, COPY_REGISTERS],
    )
