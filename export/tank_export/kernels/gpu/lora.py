"""Each row's adapter: its input times A, and that times B. `ops.LoraDelta` describes the layout."""

import triton
import triton.language as tl

from .numbers import load_row
from .rows import ADAPTER, ROW_FIELDS


@triton.jit
def shrink(
    x, norm, rows, adapters, out, column, rank, width,
    K: tl.constexpr, MATRIX_ENDS: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, matrix, r = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    slot = tl.load(rows + row * ROW_FIELDS + ADAPTER)
    if slot >= 0:
        k = tl.arange(0, BLOCK)
        start = (
            column
            + matrix * K
            + tl.where(matrix == 0, 0, tl.where(matrix == 1, MATRIX_ENDS[0], MATRIX_ENDS[1]))
        )
        a = tl.load(adapters + (slot.to(tl.int64) * rank + r) * width + start + k, k < K, 0.0)
        total = tl.sum(a * load_row(x + row * K, norm, k, K, EPS))
        tl.store(out + (row * tl.num_programs(1) + matrix) * rank + r, total)


@triton.jit
def expand(
    shrunk, rows, adapters, out, column, rank, width,
    K: tl.constexpr, MATRIX_ENDS: tl.constexpr, MATRICES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, inside = tl.load(rows + row * ROW_FIELDS + ADAPTER), n < MATRIX_ENDS[2]
    matrix = (n >= MATRIX_ENDS[0]).to(tl.int32) + (n >= MATRIX_ENDS[1]).to(tl.int32)
    total = tl.zeros((BLOCK,), tl.float32)
    for r in range(tl.where(slot >= 0, rank, 0)):
        b = tl.load(
            adapters + (slot.to(tl.int64) * rank + r) * width + column + (matrix + 1) * K + n, inside, 0.0
        )
        total += b * tl.load(shrunk + (row * MATRICES + matrix) * rank + r, inside, 0.0)
    tl.store(out + row * MATRIX_ENDS[2] + n, total, inside)
