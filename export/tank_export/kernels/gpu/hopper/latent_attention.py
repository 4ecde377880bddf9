"""Latent attention for runs of rows. A program has 64 *pairs* of a row and a head, which read the same keys.

One warpgroup copies pages. The sums of 512 columns do not fit one warpgroup's registers, so two have half
each. The first of those also computes the scores, and passes the softmax's weights to the second.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from ..attention import FLOOR
from ..latent_attention import held_vector, operand, rotated
from ..numbers import LOG2_E
from .flash import faded, masked, next_run, page_ids, softmax, times
from .layouts import along, by_rows, tile_pointers, wgmma_sums
from .operands import widened_rows
from .ring import await_empty, await_full, new_ring, publish, release

#: The pairs of a program, and the keys of a tile.
PAIRS, KEYS = gl.constexpr(64), gl.constexpr(64)


@gluon.jit
def _copy_piece(target, vectors, count, S: gl.constexpr):
    """Of a piece's vectors, `count` are held. The others may be NaN, and become zeros."""
    PIECE: gl.constexpr = target.shape[0]
    WIDTH: gl.constexpr = target.shape[1]
    EACH: gl.constexpr = 8 if vectors.dtype.element_ty.is_fp8() else 1
    if EACH > 1:
        vectors = vectors.to(gl.pointer_type(gl.int64))
    pointers = tile_pointers(vectors, PIECE, WIDTH // EACH, S.vector_dim // EACH, 8 // EACH)
    held = along(0, PIECE, by_rows(WIDTH // EACH, 8 // EACH, 4), 2) < count
    if EACH > 1:
        target.store(widened_rows(gl.load(pointers, held, 0)))
    else:
        async_copy.async_copy_global_to_shared(target, pointers, held)


@gluon.jit
def _copy_pages(rows, pages, cache, latents, keys, span, layer, S: gl.constexpr, PIECE: gl.constexpr):
    """The rotary `keys` use the barriers of the ring of `latents`."""
    _, cursor, stop = span
    turn = 0
    while cursor < stop:
        cursor, _first, end, first_page, newest, count = next_run(rows, cursor, stop, 0, KEYS)
        for i in range(count):
            base = (newest - i) * KEYS
            ids = page_ids(pages + first_page, base, end, S.page_size, 1, KEYS, PIECE)
            tile, full = await_empty(latents, turn)
            for j in gl.static_range(len(ids)):
                start = base + j * PIECE
                vectors = held_vector(cache, ids[j], start, layer, S)
                _copy_piece(tile.slice(j * PIECE, PIECE), vectors, end - start, S)
                _copy_piece(
                    keys.index(turn % 2).slice(j * PIECE, PIECE), vectors + S.latent_dim, end - start, S
                )
            if cache.dtype.element_ty.is_fp8():
                publish(full)
            else:
                async_copy.mbarrier_arrive(full, increment_count=False)
            turn += 1


@gluon.jit
def _stage_queries(tensors, queries, span, held_scale, S: gl.constexpr):
    q, absorbed, rope, cache = tensors
    top, _, stop = span
    LAYOUT: gl.constexpr = by_rows(64, 8, 4)
    pair, d = gl.minimum(top + along(0, PAIRS, LAYOUT, 2), stop * S.heads - 1), along(1, 64, LAYOUT, 2)
    factor, at = held_scale * (S.scale * LOG2_E), pair.to(gl.int64)
    parts = [
        gl.load(absorbed + at * S.latent_dim + left + d) for left in (0, 64, 128, 192, 256, 320, 384, 448)
    ]
    turned = rotated(q + at * (S.key_dim + S.rope_dim) + S.key_dim, rope + pair // S.heads * S.rope_dim, d, S)
    queries[1].store(operand(turned * factor, cache, S))
    for i in gl.static_range(len(parts)):
        queries[0].slice(64 * i, 64, 1).store(operand(parts[i].to(gl.float32) * factor, cache, S))
    fence_async_shared()


@gluon.jit
def _store(sums, factors, out, top, cursor, run_end, S: gl.constexpr):
    LAYOUT: gl.constexpr = sums.type.layout
    pair = top + along(0, PAIRS, LAYOUT, 2)
    at = pair.to(gl.int64) * S.latent_dim + along(1, sums.shape[1], LAYOUT, 2)
    own = (pair >= cursor * S.heads) & (pair < run_end * S.heads)
    gl.store(out + at, times(sums, factors).to(out.dtype.element_ty), own)


@gluon.jit
def _lead(tensors, rows, kv_scale, out, queries, latents, keys, passed, span, S: gl.constexpr):
    """Computes the softmax, and the left half of the sums."""
    HALF: gl.constexpr = S.latent_dim // 2
    EACH_PAIR: gl.constexpr = gl.SliceLayout(1, wgmma_sums(KEYS))
    weights, factors = passed
    top, cursor, stop = span
    held_scale = 1.0 if kv_scale is None else gl.load(kv_scale)
    _stage_queries(tensors, queries, span, held_scale, S)
    turn = 0
    while cursor < stop:
        run_end, first, _end, _page, newest, count = next_run(rows, cursor, stop, 0, KEYS)
        positions = first - cursor + (top + gl.arange(0, PAIRS, EACH_PAIR)) // S.heads
        best, total = (
            gl.full((PAIRS,), FLOOR, gl.float32, EACH_PAIR),
            gl.zeros((PAIRS,), gl.float32, EACH_PAIR),
        )
        sums = gl.zeros((PAIRS, HALF), gl.float32, wgmma_sums(HALF))
        for i in range(count):
            tile, scores = await_full(latents, turn), gl.zeros((PAIRS, KEYS), gl.float32, wgmma_sums(KEYS))
            scores = warpgroup_mma(queries[1], keys.index(turn % 2).permute((1, 0)), scores, use_acc=False)
            scores = warpgroup_mma(queries[0], tile.permute((1, 0)), scores)
            if (newest - i + 1) * KEYS > first:
                scores = masked(scores, positions, (newest - i) * KEYS, 0)
            scores, fade, best, total = softmax(scores, best, total)
            staged, full = await_empty(weights, turn)
            staged.store(scores.to(staged.dtype))
            factors.index(0).store(fade)
            factors.index(1).store(held_scale / gl.maximum(total, 1e-30))
            publish(full)
            sums = warpgroup_mma(staged, tile.slice(0, HALF, 1), faded(sums, fade))
            release(latents, turn)
            turn += 1
        _store(sums, held_scale / gl.maximum(total, 1e-30), out, top, cursor, run_end, S)
        cursor = run_end


@gluon.jit
def _follow(rows, out, latents, passed, span, S: gl.constexpr):
    """Computes the right half of the sums."""
    HALF: gl.constexpr = S.latent_dim // 2
    EACH_PAIR: gl.constexpr = gl.SliceLayout(1, wgmma_sums(HALF))
    weights, factors = passed
    top, cursor, stop = span
    turn = 0
    while cursor < stop:
        run_end, _first, _end, _page, _newest, count = next_run(rows, cursor, stop, 0, KEYS)
        sums, last = (
            gl.zeros((PAIRS, HALF), gl.float32, wgmma_sums(HALF)),
            gl.zeros((PAIRS,), gl.float32, EACH_PAIR),
        )
        for _ in range(count):
            tile, staged = await_full(latents, turn), await_full(weights, turn)
            fade, last = factors.index(0).load(EACH_PAIR), factors.index(1).load(EACH_PAIR)
            sums = warpgroup_mma(staged, tile.slice(HALF, HALF, 1), faded(sums, fade))
            release(weights, turn)
            release(latents, turn)
            turn += 1
        _store(sums, last, out + HALF, top, cursor, run_end, S)
        cursor = run_end


@gluon.jit
def prefill(
    q, absorbed, rope, rows, pages, kv_scale, cache, out, layer, first_row, row_count,
    S: gl.constexpr, PIECE: gl.constexpr, COPY_REGISTERS: gl.constexpr,
):  # fmt: skip
    """As `latent_attention.attend`. Late rows have the most keys, so they go first."""
    top = first_row * S.heads + (gl.num_programs(0) - 1 - gl.program_id(0)) * PAIRS
    span = top, top // S.heads, gl.minimum(gl.cdiv(top + PAIRS, S.heads), row_count)
    WIDENS: gl.constexpr = cache.dtype.element_ty.is_fp8()
    TYPE: gl.constexpr = gl.float16 if WIDENS else cache.dtype.element_ty
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    queries = (
        gl.allocate_shared_memory(TYPE, [PAIRS, S.latent_dim], LAYOUT),
        gl.allocate_shared_memory(TYPE, [PAIRS, S.rope_dim], LAYOUT),
    )
    latents = new_ring(TYPE, (2, KEYS, S.latent_dim), 1 if WIDENS else 128)
    keys = gl.allocate_shared_memory(TYPE, [2, KEYS, S.rope_dim], LAYOUT)
    factors = gl.allocate_shared_memory(gl.float32, [2, PAIRS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    passed = new_ring(TYPE, (1, PAIRS, KEYS), 1, 1), factors
    gl.warp_specialize(
        [
            (
                _lead,
                ((q, absorbed, rope, cache), rows, kv_scale, out, queries, latents, keys, passed, span, S),
            ),
            (_follow, (rows, out, latents, passed, span, S)),
            (_copy_pages, (rows, pages, cache, latents, keys, span, layer, S, PIECE)),
        ],
        [4, 4],
        [168, COPY_REGISTERS],
    )
