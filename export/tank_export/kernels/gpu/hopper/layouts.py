"""The layouts of tensors in registers that Hopper's kernels share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def by_rows(width, each, warps):
    """Each thread has `each` neighbours in a row of `width`."""
    across = min(32, max(1, width // each))
    return gl.BlockedLayout([1, each], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def wgmma_sums(width, warps=4, depth=16):
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, width, depth])


@gluon.constexpr_function
def mma_sums(k_warps, across=1):
    """The layout of `[k_warps, weights' rows, input's rows]`, where each of `k_warps` has a share of K."""
    return gl.NVMMADistributedLayout([2, 0], [k_warps, across, 1], [1, 16, 8])


@gluon.constexpr_function
def _only(layout, axis, rank):
    for other in reversed(range(rank)):
        if other != axis:
            layout = gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr, RANK: gl.constexpr):
    """Counts to `SIZE` along one axis of a tensor in `LAYOUT`. Its other axes have the size 1."""
    numbers = gl.arange(0, SIZE, _only(LAYOUT, AXIS, RANK))
    for axis in gl.static_range(RANK):
        if axis != AXIS:
            numbers = gl.expand_dims(numbers, axis)
    return numbers


@gluon.jit
def tile_pointers(start, ROWS: gl.constexpr, WIDTH: gl.constexpr, STRIDE: gl.constexpr, EACH: gl.constexpr):
    """Points to a tile in `by_rows`, with a thread's addresses a constant apart to save registers."""
    LAYOUT: gl.constexpr = by_rows(WIDTH, EACH, 4)
    AT_ONCE: gl.constexpr = max(4, 128 * EACH // WIDTH)
    row = along(0, ROWS, LAYOUT, 2)
    return start + ((row & (AT_ONCE - 1)) * STRIDE + along(1, WIDTH, LAYOUT, 2)) + (row & -AT_ONCE) * STRIDE
