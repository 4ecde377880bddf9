"""The kernels of linears and experts. Each takes as `PRODUCTS` a function from `low_bit.py` or `fp8.py`.

A *batch* says which rows a tile has: a list of rows or None, the first place in it, and their count. A
*matrix* says which weights: the codes, the scales, the tile's number and the expert.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..experts import stack_rows
from ..linear import activated, biased, store_outputs
from .layouts import along, by_rows

#: The inputs that one warp multiplies in one turn of its loop.
STEP = gl.constexpr(128)


class Product(NamedTuple):
    """`P`: the shape of a product, and how a program divides it."""

    inputs: int
    #: The rows of the matrix in a tile.
    width: int
    #: How many warps divide K among them.
    k_warps: int
    #: How many steps are on their way: of the input to shared memory, or for a few rows of the weights.
    buffers: int
    experts: int
    #: How many choices of an expert read one row of the input.
    sharing: int
    #: Whether the input comes in the order that `low_bit.py` asks for, and padded to whole steps.
    interleaved: bool


@gluon.jit
def batch_rows(batch, m):
    """The rows of the output for a tile's rows `m`. Past the end, the last one repeats."""
    members, first, count = batch
    m = first + gl.minimum(m, count - 1)
    return m if members is None else gl.load(members + m)


@gluon.jit
def own_items(items):
    """The start, stop and step of a program's loop over `items`. A smaller chip leaves some programs idle."""
    processors = gl.inline_asm_elementwise("mov.u32 $0, %nsmid;", "=r", [], gl.int32, True, 1)
    programs = gl.minimum(gl.num_programs(0), gl.maximum(processors & -2, 2))
    return gl.program_id(0), items * (gl.program_id(0) < programs), programs


@gluon.jit
def summed_over_warps(sums):
    K_WARPS: gl.constexpr = sums.shape[0]
    if K_WARPS > 1:
        sums = gl.convert_layout(
            sums, gl.BlockedLayout([K_WARPS, 1, 1], [1, 4, 8], [1, gl.num_warps(), 1], [2, 1, 0])
        )
    return gl.sum(sums, 0)


@gluon.jit
def finish(y, batch, matrix, bias, delta, has_delta, residual, out, C: gl.constexpr, P: gl.constexpr):
    """As `linear.finish`."""
    tile, expert = matrix[2], matrix[3]
    y = gl.convert_layout(y, by_rows(y.shape[1], 8 if C.gate is None else 16, gl.num_warps()))
    m = gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))
    n = stack_rows(tile, gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout)), expert, C, P.experts)
    y = activated(biased(y, batch_rows(batch, m), m < batch[2], n, bias, delta, has_delta, C), C)
    m = gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))
    columns = tile * y.shape[1] + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))
    store_outputs(y, batch_rows(batch, m), m < batch[2], columns, residual, out, C)


@gluon.jit
def linear(
    x, weight, scale, bias, delta, residual, out, rows, has_delta,
    C: gl.constexpr, D: gl.constexpr, P: gl.constexpr, PRODUCTS: gl.constexpr,
    BM: gl.constexpr, SPLITS: gl.constexpr,
):  # fmt: skip
    """As `linear.matmul`."""
    STEPS: gl.constexpr = (P.inputs + P.k_warps * STEP - 1) // (P.k_warps * STEP)
    top, tile, split = gl.program_id(0) * BM, gl.program_id(1), gl.program_id(2) if SPLITS > 1 else 0
    batch, matrix = (None, top, rows - top), (weight, scale, tile, 0)
    y = PRODUCTS(x, batch, matrix, split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS, C, D, P, BM)
    if SPLITS == 1:
        finish(y, batch, matrix, bias, delta, has_delta, residual, out, C, P)
    else:
        LAYOUT: gl.constexpr = y.type.layout
        m, j = top + along(0, BM, LAYOUT, 2), along(1, P.width, LAYOUT, 2)
        gl.store(out + ((m * gl.num_programs(1) + tile) * SPLITS + split) * P.width + j, y, m < rows)


@gluon.jit
def experts(
    x, weight, scale, bias, members, tiles, out,
    C: gl.constexpr, D: gl.constexpr, P: gl.constexpr, PRODUCTS: gl.constexpr, HEIGHTS: gl.constexpr,
):  # fmt: skip
    """As `experts.matmul`. A tile of choices is multiplied at the least of `HEIGHTS` that holds it."""
    STEPS: gl.constexpr = (P.inputs + P.k_warps * STEP - 1) // (P.k_warps * STEP)
    ACROSS: gl.constexpr = (C.ends[2] + P.width - 1) // P.width
    entry = tiles + 3 * (gl.program_id(0) // ACROSS)
    count = gl.load(entry + 2)
    batch, matrix = (
        (members, gl.load(entry + 1), count),
        (weight, scale, gl.program_id(0) % ACROSS, gl.load(entry)),
    )
    for i in gl.static_range(1, len(HEIGHTS)):
        if (count > HEIGHTS[i - 1]) & (count <= HEIGHTS[i]):
            y = PRODUCTS(x, batch, matrix, 0, STEPS, C, D, P, HEIGHTS[i])
            finish(y, batch, matrix, bias, None, 0, None, out, C, P)
