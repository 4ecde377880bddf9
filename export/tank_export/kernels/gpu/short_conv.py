"""A short convolution between two gates."""

import triton
import triton.language as tl

from .recurrence import convolved, keep_input, position_of


@triton.jit
def convolve(
    x, conv, conv_bias, rows, pages, cache, out, layer, decode_rows, row_count,
    L: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row that is alone in its sequence also keeps its input, as no other row reads that place."""
    row, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    batch = rows, pages, cache, layer, row_count
    live = (c < L.channels) & (position_of(batch, row) >= 0)
    gate = tl.load(x + row * L.row_width + L.channels + c, live, 0.0).to(tl.float32)
    total = convolved(x, conv, conv_bias, batch, row, c, live, L)
    tl.store(out + row * L.channels + c, gate * total, c < L.channels)
    if row < decode_rows:
        keep_input(x, batch, row, c, L)


@triton.jit
def finish(x, rows, pages, cache, layer, first_row, row_count, L: tl.constexpr, BLOCK: tl.constexpr):
    c = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    keep_input(x, (rows, pages, cache, layer, row_count), first_row + tl.program_id(0), c, L)
