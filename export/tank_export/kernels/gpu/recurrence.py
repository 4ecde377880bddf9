"""What recurrent layers share: the state in a page, a short convolution, and the walk over a step's rows.

A *batch* is the rows, the pages, the cache, the layer and the count of rows. `L` is a `StateLayout`.
"""

import triton
import triton.language as tl

from .rows import EXTENT, FIRST_PAGE, POSITION, ROW_FIELDS, layer_slot


@triton.jit
def _field(batch, row, FIELD: tl.constexpr):
    return tl.load(batch[0] + row * ROW_FIELDS + FIELD)


@triton.jit
def position_of(batch, row):
    return _field(batch, row, POSITION)


@triton.jit
def state_at(batch, row, position, L: tl.constexpr):
    """Points to the state in the page that has `position` of the sequence of `row`."""
    page = tl.load(batch[1] + _field(batch, row, FIRST_PAGE) + tl.maximum(position, 0) // L.page_size)
    return batch[2] + layer_slot(page.to(tl.int64), batch[3], L.layers) * (L.matrices + L.taps * L.channels)


@triton.jit
def _input_at(batch, row, position, L: tl.constexpr):
    return state_at(batch, row, position, L) + (tl.maximum(position, 0) % L.taps * L.channels + L.matrices)


@triton.jit
def _has(batch, row, offset):
    """Whether the step also has the position that is `offset` from that of `row`."""
    other = tl.minimum(tl.maximum(row + offset, 0), batch[4] - 1)
    position = position_of(batch, other)
    follows = (other == row + offset) & (position >= 0) & (position == position_of(batch, row) + offset)
    return follows & (_field(batch, other, FIRST_PAGE) == _field(batch, row, FIRST_PAGE))


@triton.jit
def _fresh_input(x, row, c, real, L: tl.constexpr):
    own = x + row.to(tl.int64) * L.row_width + c
    values = tl.load(own + L.first_column, real, 0.0).to(tl.float32)
    if L.factor_column > 0:
        values *= tl.load(own + L.factor_column, real, 0.0).to(tl.float32)
    return values


@triton.jit
def convolved(x, conv, bias, batch, row, c, real, L: tl.constexpr):
    """The channels `c` of one row. Earlier inputs come from this step's rows, or else from the cache."""
    position, total = position_of(batch, row), tl.zeros(c.shape, tl.float32)
    if bias is not None:
        total += tl.load(bias + c, real, 0.0).to(tl.float32)
    for age in tl.static_range(L.taps):
        fresh, seen = _has(batch, row, -age), real & (position >= age)
        values = _fresh_input(x, row - age, c, seen & fresh, L)
        values += tl.load(_input_at(batch, row, position - age, L) + c, seen & (fresh == 0), 0.0)
        total += values * tl.load(conv + c * L.taps + (L.taps - 1 - age), real, 0.0).to(tl.float32)
    return total


@triton.jit
def keep_input(x, batch, row, c, L: tl.constexpr):
    """Keeps the channels `c` of a row for later steps, unless a later row of this step takes that place."""
    position, known = position_of(batch, row), _field(batch, row, EXTENT)
    replaced = (position % L.page_size + L.taps < L.page_size) & _has(batch, row, L.taps)
    if (position >= 0) & (position < known) & ((replaced == 0) | (position + L.taps >= known)):
        real = c < L.channels
        tl.store(_input_at(batch, row, position, L) + c, _fresh_input(x, row, c, real, L), real)


@triton.jit
def _chunk_length(batch, row, m, L: tl.constexpr):
    """A chunk has up to `len(m)` rows from `row` on: of one page of one sequence, or only proposals."""
    position = position_of(batch, row)
    within = _has(batch, row, m) & (position % L.page_size + m < L.page_size)
    return tl.min(tl.where((within & (position + m != _field(batch, row, EXTENT))) | (m == 0), m.shape[0], m))


@triton.jit
def _starts_run(batch, row, first_row):
    """Whether the state before `row` must be read from the cache."""
    return (row == first_row) | (_has(batch, row, -1) == 0)


@triton.jit
def _ends_state(batch, row, count, L: tl.constexpr):
    """Whether the state after the chunk of `count` rows is the last that its page gets in this step."""
    position, known = position_of(batch, row), _field(batch, row, EXTENT)
    ends = ((position + count) % L.page_size == 0) | (_has(batch, row, count) == 0)
    return (position < known) & (ends | (position + count == known))


@triton.jit
def in_chunks(
    advance: tl.constexpr, operands, columns, batch, first_row,
    S: tl.constexpr, L: tl.constexpr, BM: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    """Goes through the rows up to `BM` at a time, and keeps a program's columns of the state in registers.

    `advance` writes the results of a chunk, and returns the state after it. The rows that are not `live`
    repeat the chunk's last.
    """
    _, _, held, real_keys, real_values = columns
    m, real, cursor = tl.arange(0, BM), real_keys[:, None] & real_values[None, :], first_row
    state = tl.zeros(held.shape, tl.float32)
    while cursor < batch[4]:
        position, count = position_of(batch, cursor), _chunk_length(batch, cursor, m, L)
        if position >= 0:
            if _starts_run(batch, cursor, first_row):
                state = tl.load(state_at(batch, cursor, position - 1, L) + held, real & (position > 0), 0.0)
            live, row = m < count, (cursor + tl.minimum(m, count - 1)).to(tl.int64)
            state = advance(operands, columns, state, row, live, m, S, L, EXACT)
            if _ends_state(batch, cursor, count, L):
                tl.store(state_at(batch, cursor, position, L) + held, state, real)
        cursor += count


@triton.jit
def silu(x):
    return x / (1 + tl.exp(-x))


@triton.jit
def softplus(x):
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def product(a, b, EXACT: tl.constexpr):
    return tl.dot(a, b, input_precision="ieee") if EXACT else tl.dot(a, b)
