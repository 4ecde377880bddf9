"""Copies a run's keys and values from their pages into two rings, from the newest tile to the oldest.

They are copied by `cp.async` and not by TMA, since that writes zeros in place of unused slots, which may hold
NaN. An fp8 cache is widened in registers, while its next codes are on their way. That barely keeps up with
the warpgroups that attend, so each instruction here counts.

A *source* is the cache, the run's list of pages, the layer, the KV head, and the run's first position and
end. A *tile* is its first position, and for each of its pieces a pointer to the keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from ..attention import key_offsets
from ..numbers import load_if
from . import kv_ring, tma
from .flash import page_ids
from .layouts import along, by_rows, tile_pointers
from .operands import widened


@gluon.jit
def _look_up(source, base, S: gl.constexpr, BN: gl.constexpr, PIECE: gl.constexpr):
    """Starts to load the pages of the tile at `base`. Outside the sequence, page 0 stands in."""
    return base, page_ids(source[1], base, source[5], S.page_size, S.page_parts, BN, PIECE)


@gluon.jit
def _tile(source, listed, S: gl.constexpr, BN: gl.constexpr, PIECE: gl.constexpr):
    cache, layer, kv_head = source[0], source[2], source[3]
    base, ids, pieces = listed[0], listed[1], ()
    origin = key_offsets(gl.to_tensor(0), 0, layer, kv_head, S)
    stride = (key_offsets(gl.to_tensor(1), 0, layer, kv_head, S) - origin).to(gl.int32)
    for i in gl.static_range(len(ids)):
        slot = (i * PIECE if BN % S.page_size == 0 else gl.maximum(base, 0) + i * PIECE) % S.page_size
        pieces += (cache + origin + gl.multiple_of(ids[i].to(gl.int64) * stride, 16) + slot * S.head_dim,)
    return base, pieces


@gluon.jit
def _held(source, start, LAYOUT: gl.constexpr, S: gl.constexpr, PIECE: gl.constexpr):
    first, end = source[4], source[5]
    t = along(0, PIECE, LAYOUT, 2)
    return (t < end - start) & (t > first - S.window - start) if S.window > 0 else t < end - start


@gluon.jit
def _fetch(source, tile, VALUES: gl.constexpr, MASKED: gl.constexpr, S: gl.constexpr, PIECE: gl.constexpr):
    """Starts to load a tile's codes, eight to a thread, if the cache is in fp8."""
    WORDS: gl.constexpr = S.head_dim // 4
    base, pieces, codes = tile[0], tile[1], ()
    if source[0].dtype.element_ty.is_fp8():
        for i in gl.static_range(len(pieces)):
            start = pieces[i].to(gl.pointer_type(gl.int32)) + VALUES * S.kv_heads * S.page_size * WORDS
            words = tile_pointers(start, PIECE, WORDS, WORDS, 2)
            held = _held(source, base + i * PIECE, words.type.layout, S, PIECE)
            codes += (load_if(words, held, not MASKED),)
    return codes


@gluon.jit
def _put(tiles, turn, source, tile, codes, VALUES: gl.constexpr, MASKED: gl.constexpr, S: gl.constexpr):
    """Fills a buffer with the widened `codes`, or if there are none straight from the cache."""
    base, pieces = tile
    slot, full = kv_ring.await_empty(tiles, VALUES, turn)
    buffer = tiles.index(slot)
    PIECE: gl.constexpr = buffer.shape[0] // len(pieces)
    if len(codes) > 0:
        for i in gl.static_range(len(pieces)):
            buffer.slice(i * PIECE, PIECE).store(gl.reshape(widened(codes[i], gl.float16), PIECE, S.head_dim))
        fence_async_shared()
        tma.arrive(full)
    else:
        for i in gl.static_range(len(pieces)):
            start = pieces[i] + VALUES * S.kv_heads * S.page_size * S.head_dim
            held = _held(source, base + i * PIECE, by_rows(S.head_dim, 8, 4), S, PIECE) if MASKED else None
            async_copy.async_copy_global_to_shared(
                buffer.slice(i * PIECE, PIECE), tile_pointers(start, PIECE, S.head_dim, S.head_dim, 8), held
            )
        tma.arrive_after_copies(full)


@gluon.jit
def start_run(source, newest, S: gl.constexpr, BN: gl.constexpr, PIECE: gl.constexpr):
    """Starts the loads that need no buffer, and returns them for `copy_run`."""
    tile = _tile(source, _look_up(source, newest * BN, S, BN, PIECE), S, BN, PIECE)
    listed = _look_up(source, (newest - 1) * BN, S, BN, PIECE)
    return tile, listed, _fetch(source, tile, 0, True, S, PIECE)


@gluon.jit
def copy_run(source, started, count, tiles, turn, S: gl.constexpr, PIECE: gl.constexpr):
    """Keys are a tile ahead of values, as that is the order in which their buffers come free."""
    tile, listed, key_codes = started
    BN: gl.constexpr = tiles.shape[1]
    # Without a window, only the newest tile has unused slots.
    MASKED: gl.constexpr = S.window > 0
    following, listed = _tile(source, listed, S, BN, PIECE), _look_up(source, listed[0] - BN, S, BN, PIECE)
    _put(tiles, turn, source, tile, key_codes, 0, True, S)
    key_codes = _fetch(source, following, 0, MASKED, S, PIECE)
    value_codes = _fetch(source, tile, 1, True, S, PIECE)
    for i in range(count):
        later, listed = _tile(source, listed, S, BN, PIECE), _look_up(source, listed[0] - BN, S, BN, PIECE)
        if i + 1 < count:
            _put(tiles, turn + i + 1, source, following, key_codes, 0, MASKED, S)
        key_codes = _fetch(source, later, 0, MASKED, S, PIECE)
        _put(tiles, turn + i, source, tile, value_codes, 1, True, S)
        value_codes = _fetch(source, following, 1, MASKED, S, PIECE)
        tile, following = following, later
