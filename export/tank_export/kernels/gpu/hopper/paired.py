"""Products of many rows with plain fp8 or 16-bit weights, by pairs of programs.

The L2 cache and the power that it draws limit such a product. So two programs take neighbouring rows of the
same columns, and each copies one *half* of the weights for both. With a gate, the halves are the same columns
of the two matrices. Where the tiles of rows are odd, some pairs have different columns, and share nothing. In
each program two warps copy into a ring of buffers, while two warpgroups multiply.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..linear import activated, biased, column_scales
from ..numbers import gated
from . import tma
from .layouts import along, tile_pointers, wgmma_sums
from .products import own_items

#: The rows of one program's tile.
HEIGHT = gl.constexpr(128)
#: How many tiles, one below the other, are done before the next columns. Their input stays in the L2 cache.
_BAND = gl.constexpr(32)


@gluon.jit
def _addresses(P: gl.constexpr):
    """Shared memory holds the buffers of weights, those of inputs, and then the barriers of both kinds."""
    weights = tma.first_address()
    inputs = weights + P.buffers * P.width * tma.ROW_BYTES
    full = inputs + P.buffers * HEIGHT * tma.ROW_BYTES
    return weights, inputs, full, full + 8 * P.buffers


@gluon.jit
def _work(item, rows, C: gl.constexpr, P: gl.constexpr):
    """Returns an item's first row, and its tile of columns. An item past the end repeats the last.

    The last tile of rows overlaps the one before, since the TMA is slow to copy rows that do not exist.
    """
    ACROSS: gl.constexpr = (C.ends[2] + P.width - 1) // P.width
    item = gl.minimum(item, gl.cdiv(rows, HEIGHT) * ACROSS - 1)
    band, within = item // (_BAND * ACROSS) * _BAND, item % (_BAND * ACROSS)
    down = gl.minimum(gl.cdiv(rows, HEIGHT) - band, _BAND)
    return gl.minimum((band + within % down) * HEIGHT, gl.maximum(rows - HEIGHT, 0)), within // down


@gluon.jit
def _first_row(tile, half, C: gl.constexpr, P: gl.constexpr):
    return (2 * tile + half) * (P.width // 2) if C.gate is None else tile * (P.width // 2) + half * C.ends[0]


@gluon.jit
def _copy(matrix, descriptors, work, C: gl.constexpr, P: gl.constexpr, OF_X: gl.constexpr):
    """One warp copies either the inputs or the weights."""
    BYTES: gl.constexpr = P.inputs * matrix.dtype.element_ty.primitive_bitwidth // 8
    ROOM: gl.constexpr = HEIGHT if OF_X else P.width
    rows, items = work
    weights, inputs, full, empty = _addresses(P)
    half, box = gl.program_id(0) % 2, gl.minimum(rows, HEIGHT) if OF_X else P.width // 2
    descriptor = descriptors + (2 * gl.program_id(0) + OF_X) * tma.DESCRIPTOR_BYTES
    draft = full + (2 + OF_X) * tma.DESCRIPTOR_BYTES
    tma.describe(descriptor, draft, matrix, rows if OF_X else C.ends[2], BYTES, box)
    tma.meet_partner()
    # Each weight is read only once if one pair has all rows.
    policy, turn = tma.cache_policy((OF_X == 0) & (rows <= 2 * HEIGHT)), 0
    first, last, stride = own_items(items)
    for item in range(first, last, stride):
        top, tile = _work(item, rows, C, P)
        shares = _work(item ^ 1, rows, C, P)[1] == tile
        for byte in range(0, BYTES, tma.ROW_BYTES):
            slot = turn % P.buffers
            tma.wait(empty + 8 * slot, (turn // P.buffers & 1) ^ 1)
            barrier, target = full + 8 * slot, (inputs if OF_X else weights) + slot * ROOM * tma.ROW_BYTES
            tma.expect(barrier, (box if OF_X else P.width) * tma.ROW_BYTES)
            if OF_X:
                tma.copy(target, descriptor, top, byte, barrier, policy, False)
            elif shares:
                at = target + half * box * tma.ROW_BYTES
                tma.copy(at, descriptor, _first_row(tile, half, C, P), byte, barrier, policy, True)
            else:
                for each in gl.static_range(2):
                    at = target + each * box * tma.ROW_BYTES
                    tma.copy(at, descriptor, _first_row(tile, each, C, P), byte, barrier, policy, False)
            turn += 1
    # A program must not end while its partner may still arrive at its barriers.
    for late in range(turn, turn + P.buffers):
        tma.wait(empty + 8 * (late % P.buffers), (late // P.buffers & 1) ^ 1)


@gluon.jit
def _operands(buffers, turn, P: gl.constexpr, GROUP: gl.constexpr):
    """Waits for a turn's buffers, and returns the warpgroup's rows and the weights."""
    inputs, weights = buffers
    slot = turn % P.buffers
    tma.wait(_addresses(P)[2] + 8 * slot, turn // P.buffers & 1)
    return inputs.index(P.buffers * P.width // 64 + 2 * slot + GROUP), weights.index(slot).permute((1, 0))


@gluon.jit
def _release(turn, P: gl.constexpr):
    tma.arrive_in_both(_addresses(P)[3] + 8 * (turn % P.buffers))


@gluon.jit
def _half_of(tensor, top, left, rows, C: gl.constexpr, P: gl.constexpr):
    """Points to a warpgroup's half of a tile in the output or the residual, and says what lies inside it."""
    WIDTH: gl.constexpr = C.ends[2] if C.gate is None else C.ends[0]
    pointers = tile_pointers(tensor + (top.to(gl.int64) * WIDTH + left), 64, P.width // 2, WIDTH, 8)
    LAYOUT: gl.constexpr = pointers.type.layout
    inside = along(0, 64, LAYOUT, 2) < rows - top
    if WIDTH % P.width != 0:
        inside &= left + along(1, P.width // 2, LAYOUT, 2) < WIDTH
    return pointers, inside


@gluon.jit
def _columns(first_row, LAYOUT: gl.constexpr, C: gl.constexpr, P: gl.constexpr):
    """The rows of the matrix for a half's columns. Past the end, the last repeats."""
    n = first_row + gl.arange(0, P.width // 2, LAYOUT)
    return n if gl.constexpr(C.ends[2]) % P.width == 0 else gl.minimum(n, C.ends[2] - 1)


@gluon.jit
def _fetch(tensors, top, first_row, rows, C: gl.constexpr, M: gl.constexpr, P: gl.constexpr):
    """Starts to load a half's scales, and its residual if there is one."""
    _, scale, _, _, residual, _ = tensors
    fetched = (
        column_scales(scale, _columns(first_row, gl.BlockedLayout([1], [32], [4], [0]), C, P), C, M, 1.0),
    )
    if residual is not None:
        pointers, inside = _half_of(residual, top, first_row, rows, C, P)
        fetched += (gl.load(pointers, inside, 0.0),)
    return fetched


@gluon.jit
def _scaled(
    y, fetched, tensors, top, first_row, rows, has_delta, C: gl.constexpr, M: gl.constexpr, P: gl.constexpr
):
    """Applies the columns' scales to a half, and adds its biases and the adapter's delta."""
    COLUMNS: gl.constexpr = gl.SliceLayout(0, y.type.layout)
    if M.scaling != "none":
        y *= gl.convert_layout(fetched[0], COLUMNS)[None, :]
    m, n = top + gl.arange(0, 64, gl.SliceLayout(1, y.type.layout)), _columns(first_row, COLUMNS, C, P)
    return biased(y, m, m < rows, n, tensors[2], tensors[3], has_delta, C)


@gluon.jit
def _store(y, fetched, top, left, rows, out, C: gl.constexpr, P: gl.constexpr):
    if len(fetched) > 1:
        y += gl.convert_layout(fetched[1], y.type.layout).to(gl.float32)
    pointers, inside = _half_of(out, top, left, rows, C, P)
    gl.store(pointers, gl.convert_layout(y.to(out.dtype.element_ty), pointers.type.layout), inside)


@gluon.jit
def _multiply(
    tensors, buffers, work, has_delta,
    C: gl.constexpr, M: gl.constexpr, P: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    """Computes 64 rows of each tile. What its end needs from memory arrives while its products run."""
    x_scale, out = tensors[0], tensors[5]
    rows, items = work
    DEPTH: gl.constexpr = buffers[0].shape[2]
    SUMS: gl.constexpr = wgmma_sums(P.width, 4, DEPTH // 4)
    tma.meet_partner()
    turn = 0
    first, last, stride = own_items(items)
    for item in range(first, last, stride):
        top, tile = _work(item, rows, C, P)
        top, left, right = top + 64 * GROUP, _first_row(tile, 0, C, P), _first_row(tile, 1, C, P)
        x, w = _operands(buffers, turn, P, GROUP)
        running = warpgroup_mma(x, w, gl.zeros((64, P.width), gl.float32, SUMS), use_acc=False, is_async=True)
        m = gl.minimum(top + gl.arange(0, 64, gl.SliceLayout(1, SUMS)), rows - 1)
        row_scales = gl.full((64,), 1, gl.float32, m.type.layout) if x_scale is None else gl.load(x_scale + m)
        fetched = _fetch(tensors, top, left, rows, C, M, P)
        other_fetched = _fetch(tensors, top, right, rows, C, M, P)
        for _ in range(DEPTH, P.inputs, DEPTH):
            turn += 1
            x, w = _operands(buffers, turn, P, GROUP)
            running = warpgroup_mma(x, w, running, is_async=True)
            warpgroup_mma_wait(1, [m])
            _release(turn - 1, P)
        sums = warpgroup_mma_wait(0, [running])
        _release(turn, P)
        turn += 1

        y, other = gl.split(
            gl.permute(gl.reshape(sums * row_scales[:, None], 64, 2, P.width // 2), (0, 2, 1))
        )
        y = _scaled(y, fetched, tensors, top, left, rows, has_delta, C, M, P)
        if C.gate is None:
            _store(activated(y, C), fetched, top, left, rows, out, C, P)
        other = _scaled(other, other_fetched, tensors, top, right, rows, has_delta, C, M, P)
        if C.gate is None:
            _store(activated(other, C), other_fetched, top, right, rows, out, C, P)
        else:
            _store(
                gated(y, other, C.gate, C.limit, C.slope) * C.multiplier, fetched, top, left, rows, out, C, P
            )


@gluon.jit
def linear(
    x, x_scale, weight, scale, bias, delta, residual, descriptors, out, rows, items, has_delta,
    C: gl.constexpr, M: gl.constexpr, P: gl.constexpr,
):  # fmt: skip
    """As `linear.matmul`. A program stays on its processor and takes `items` in turn."""
    TYPE: gl.constexpr = x.dtype.element_ty
    DEPTH: gl.constexpr = tma.ROW_BYTES * 8 // TYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, TYPE.primitive_bitwidth)
    LINES: gl.constexpr = P.buffers * (P.width + HEIGHT)
    room = gl.allocate_shared_memory(TYPE, [LINES // 8 + 1, 8, DEPTH], LAYOUT)
    buffers = (
        room._reinterpret(TYPE, [LINES // 64, 64, DEPTH], LAYOUT),
        room._reinterpret(TYPE, [LINES // P.width, P.width, DEPTH], LAYOUT),
    )
    _, _, full, empty = _addresses(P)
    for slot in gl.static_range(P.buffers):
        tma.init_barrier(full + 8 * slot, 2)
        tma.init_barrier(empty + 8 * slot, 16)
    tensors, work = (x_scale, scale, bias, delta, residual, out), (rows, items)
    # With a branch by warp, `ptxas` would take all the code as divergent, and need more registers for it.
    gl.warp_specialize(
        [
            (_multiply, (tensors, buffers, work, has_delta, C, M, P, 0)),
            (_multiply, (tensors, buffers, work, has_delta, C, M, P, 1)),
            (_copy, (weight, descriptors, work, C, P, 0)),
            (_copy, (x, descriptors, work, C, P, 1)),
            (tma.meet_partner, ()),
        ],
        [4, 1, 1, 2],
        [240, 24, 24, 24],
    )
