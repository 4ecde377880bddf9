"""Adds a row's adapter to the product of an expert or of a head. `ops.lora.LowRank` describes the layout.

A row has `PER_ROW` products. They are its heads, or with `ids` its choices of experts.
"""

import triton
import triton.language as tl

from .numbers import load_row
from .rows import ADAPTER, ROW_FIELDS


@triton.jit
def _slot_and_group(rows, ids, product, PER_ROW: tl.constexpr):
    slot = tl.load(rows + product // PER_ROW * ROW_FIELDS + ADAPTER)
    group = product % PER_ROW if ids is None else tl.load(ids + product)
    return slot.to(tl.int64), group.to(tl.int64)


@triton.jit
def shrink(
    x, norm, rows, ids, adapters, out, column, rank, width,
    K: tl.constexpr, SHRINK_AT: tl.constexpr, SHRINK_STEP: tl.constexpr, PER_ROW: tl.constexpr,
    SHARING: tl.constexpr, X_STRIDE: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Computes one rank of one product. `SHARING` products read the same vector of `x`."""
    product, r = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, group = _slot_and_group(rows, ids, product, PER_ROW)
    if slot >= 0:
        k = tl.arange(0, BLOCK)
        vector = adapters + (slot * rank + r) * width + column + SHRINK_AT + group * SHRINK_STEP
        values = load_row(x + product // SHARING * X_STRIDE, norm, k, K, EPS)
        tl.store(out + product * rank + r, tl.sum(tl.load(vector + k, k < K, 0.0) * values))


@triton.jit
def expand(
    shrunk, rows, ids, adapters, out, column, rank, width,
    N: tl.constexpr, EXPAND_AT: tl.constexpr, EXPAND_STEP: tl.constexpr, PER_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds to `BLOCK` outputs of one product."""
    product, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, group = _slot_and_group(rows, ids, product, PER_ROW)
    if slot >= 0:
        total = tl.load(out + product * N + n, n < N, 0.0).to(tl.float32)
        for r in range(rank):
            vector = adapters + (slot * rank + r) * width + column + EXPAND_AT + group * EXPAND_STEP
            total += tl.load(vector + n, n < N, 0.0) * tl.load(shrunk + product * rank + r)
        tl.store(out + product * N + n, total.to(out.dtype.element_ty), n < N)
