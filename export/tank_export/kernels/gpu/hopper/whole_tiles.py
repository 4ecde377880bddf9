"""Copies tiles of keys and values that have no unused slots by TMA. Paired programs each copy half for both.

Reading the L2 cache draws about a tenth of attention's power, and a long prompt runs at the chip's limit.
The TMA sees a matrix with a row for each vector: a 16-bit cache, or else the copy from `widening.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..attention import key_offsets
from . import kv_ring, tma


@gluon.constexpr_function
def _box_rows(keys, piece, is_widened):
    """A box lies in one page, and in one half of a tile."""
    return keys // 2 if is_widened else min(keys // 2, piece)


@gluon.jit
def describe(descriptor, cache, widened, tiles, S: gl.constexpr, PIECE: gl.constexpr):
    BOX: gl.constexpr = _box_rows(tiles.shape[1], PIECE, widened is not None)
    matrix = cache if widened is None else widened
    tma.describe(descriptor, kv_ring.spare_address(tiles), matrix, 2**31 - 1, 2 * S.head_dim, BOX)


@gluon.jit
def _own_start(BN: gl.constexpr, S: gl.constexpr):
    return gl.program_id(0) % 2 * (BN // 2) if S.paired else 0


@gluon.jit
def _boxes(source, tile, S: gl.constexpr, BN: gl.constexpr, BOX: gl.constexpr):
    """The first row of each box that this program copies of a tile's keys. Before the first, it repeats."""
    cache, table, layer, kv_head = source[0], source[1], source[2], source[3]
    tile, rows = gl.maximum(tile, 0), ()
    origin = key_offsets(gl.to_tensor(0), 0, layer, kv_head, S) // S.head_dim
    stride = key_offsets(gl.to_tensor(1), 0, layer, kv_head, S) // S.head_dim - origin
    for i in gl.static_range(BN // (2 if S.paired else 1) // BOX):
        within = _own_start(BN, S) + i * BOX
        if cache.dtype.element_ty.is_fp8():
            rows += ((tile * S.kv_heads + kv_head) * 2 * BN + within,)
        else:
            page = gl.load(table + (tile * BN + within) // S.page_size * S.page_parts)
            rows += (origin.to(gl.int32) + page * stride.to(gl.int32) + (tile * BN + within) % S.page_size,)
    return rows


@gluon.jit
def _put(tiles, RING: gl.constexpr, turn, descriptor, boxes, later, S: gl.constexpr, BOX: gl.constexpr):
    """Copies the rows that are so many `later` than `boxes`. A buffer holds 64 columns at a time."""
    BN: gl.constexpr = tiles.shape[1]
    slot, full = kv_ring.await_empty(tiles, RING, turn)
    # Each warp expects a quarter of the buffer.
    tma.expect(full, BN * S.head_dim // 2)
    policy = tma.cache_policy(gl.to_tensor(False))
    for i in gl.static_range(len(boxes)):
        for j in gl.static_range(S.head_dim // 64):
            target = kv_ring.address(tiles, slot) + (j * BN + _own_start(BN, S) + i * BOX) * tma.ROW_BYTES
            tma.copy(target, descriptor, boxes[i] + later, j * tma.ROW_BYTES, full, policy, S.paired)


@gluon.jit
def copy_whole(source, descriptor, newest, count, tiles, turn, S: gl.constexpr, PIECE: gl.constexpr):
    """As `pages.copy_run`."""
    BN: gl.constexpr = tiles.shape[1]
    IS_WIDENED: gl.constexpr = source[0].dtype.element_ty.is_fp8()
    BOX: gl.constexpr = _box_rows(BN, PIECE, IS_WIDENED)
    TO_VALUES: gl.constexpr = BN if IS_WIDENED else S.kv_heads * S.page_size
    boxes, following = _boxes(source, newest, S, BN, BOX), _boxes(source, newest - 1, S, BN, BOX)
    _put(tiles, kv_ring.KEYS, turn, descriptor, boxes, 0, S, BOX)
    for i in range(count):
        later = _boxes(source, newest - i - 2, S, BN, BOX)
        if i + 1 < count:
            _put(tiles, kv_ring.KEYS, turn + i + 1, descriptor, following, 0, S, BOX)
        _put(tiles, kv_ring.VALUES, turn + i, descriptor, boxes, TO_VALUES, S, BOX)
        boxes, following = following, later
