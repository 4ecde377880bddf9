"""The small ops, which work row by row."""

import triton
import triton.language as tl

from sharktank_like.ops import batching, pictures
from tank_runtime.bundle.sections import ROOM_SHIFT

from .numbers import gated, load_row, widen

TOKEN = tl.constexpr(batching.TOKEN)
POSITION = tl.constexpr(batching.POSITION)
FIRST_PAGE = tl.constexpr(batching.FIRST_PAGE)
ADAPTER = tl.constexpr(batching.ADAPTER)
EXTENT = tl.constexpr(batching.EXTENT)
ROW_FIELDS = tl.constexpr(batching.ROW_FIELDS)
FEATURE = tl.constexpr(pictures.FEATURE)
FIRST_AXIS = tl.constexpr(pictures.FIRST_AXIS)
PLACE_FIELDS = tl.constexpr(pictures.PLACE_FIELDS)
_ROOM_SHIFT = tl.constexpr(ROOM_SHIFT)


@triton.jit
def split_layer(layer, LAYERS: tl.constexpr):
    """The layers that a part of a page has room for, which in a stage are not `LAYERS`, and the index."""
    room = layer >> _ROOM_SHIFT
    return tl.where(room > 0, room, LAYERS), layer - (room << _ROOM_SHIFT)


@triton.jit
def layer_slot(page, layer, LAYERS: tl.constexpr):
    """Counts the layers of the cache before this one in that page. 32 bits would wrap in a large pool."""
    room, index = split_layer(layer, LAYERS)
    return page.to(tl.int64) * room + index


@triton.jit
def gather(
    indices, table, scale, out,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, MULTIPLIER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Row `indices[i * STRIDE]` of `table`, for embeddings and `TakeRows`."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + row * STRIDE).to(tl.int64)
    values = widen(tl.load(table + index * WIDTH + columns, columns < WIDTH))
    if scale is not None:
        values = values.to(tl.float32) * tl.load(scale + index)
    if MULTIPLIER != 1:
        values = values.to(tl.float32) * MULTIPLIER
    tl.store(out + row * WIDTH + columns, values.to(out.dtype.element_ty), columns < WIDTH)


@triton.jit
def _constant(VALUES: tl.constexpr, i):
    result = tl.zeros(i.shape, tl.float32)
    for j in tl.static_range(len(VALUES)):
        result = tl.where(i == j, VALUES[j], result)
    return result


@triton.jit
def rope_table(
    rows, places, out,
    FREQUENCIES: tl.constexpr, LONG_FREQUENCIES: tl.constexpr, SWITCH: tl.constexpr, MAGNITUDE: tl.constexpr,
    AXES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = len(FREQUENCIES)
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    frequencies = _constant(FREQUENCIES, i)
    if SWITCH > 0:
        long = tl.load(rows + row * ROW_FIELDS + EXTENT) > SWITCH
        frequencies = tl.where(long, _constant(LONG_FREQUENCIES, i), frequencies)
    position = tl.load(rows + row * ROW_FIELDS + POSITION)
    if places is not None:
        position += tl.load(places + row * PLACE_FIELDS + FIRST_AXIS + _constant(AXES, i).to(tl.int32))
    angles = position.to(tl.float32) * frequencies
    tl.store(out + row * 2 * HALF + i, tl.cos(angles) * MAGNITUDE, i < HALF)
    tl.store(out + row * 2 * HALF + HALF + i, tl.sin(angles) * MAGNITUDE, i < HALF)


@triton.jit
def join(
    first, second, out, FIRST: tl.constexpr, SECOND: tl.constexpr, GATE: tl.constexpr, LIMIT: tl.constexpr,
    SLOPE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(first + row * FIRST + i, i < FIRST), tl.load(second + row * SECOND + i, i < SECOND)
    if GATE is None:
        tl.store(out + row * (FIRST + SECOND) + i, a, i < FIRST)
        tl.store(out + row * (FIRST + SECOND) + FIRST + i, b, i < SECOND)
    else:
        tl.store(
            out + row * FIRST + i, gated(a.to(tl.float32), b.to(tl.float32), GATE, LIMIT, SLOPE), i < FIRST
        )


@triton.jit
def add_norm(x, norm, residual, scale, out, WIDTH: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr):
    start, i = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    total = load_row(x + start, norm, i, WIDTH, EPS)
    if residual is not None:
        total += tl.load(residual + start + i, i < WIDTH).to(tl.float32)
    if scale is not None:
        total *= tl.load(scale).to(tl.float32)
    tl.store(out + start + i, total, i < WIDTH)


@triton.jit
def layer_norm(x, norm, bias, out, WIDTH: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr):
    start, i = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    values = load_row(x + start, None, i, WIDTH, EPS)
    values = tl.where(i < WIDTH, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS) * load_row(norm, None, i, WIDTH, EPS)
    tl.store(out + start + i, values + load_row(bias, None, i, WIDTH, EPS), i < WIDTH)


@triton.jit
def put_features(
    x, features, places, out, level, WIDTH: tl.constexpr, LEVELS: tl.constexpr, BLOCK: tl.constexpr
):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(places + row * PLACE_FIELDS + FEATURE).to(tl.int64) - 1
    kept = tl.load(x + row * WIDTH + i, (i < WIDTH) & ((index < 0) | (level > 0)), 0.0)
    own = tl.load(features + (index * LEVELS + level) * WIDTH + i, (i < WIDTH) & (index >= 0), 0.0)
    tl.store(out + row * WIDTH + i, kept.to(tl.float32) + own.to(tl.float32), i < WIDTH)


@triton.jit
def norm_qk(
    x, q_norm, k_norm, out,
    Q_WIDTH: tl.constexpr, KV_WIDTH: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    q, i = tl.program_id(0).to(tl.int64) * (Q_WIDTH + 2 * KV_WIDTH), tl.arange(0, BLOCK)
    k, v = q + Q_WIDTH, q + Q_WIDTH + KV_WIDTH
    tl.store(out + q + i, load_row(x + q, q_norm, i, Q_WIDTH, EPS), i < Q_WIDTH)
    tl.store(out + k + i, load_row(x + k, k_norm, i, KV_WIDTH, EPS), i < KV_WIDTH)
    tl.store(out + v + i, tl.load(x + v + i, i < KV_WIDTH), i < KV_WIDTH)


@triton.jit
def add_gated(x, gate, residual, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    start, i = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    added = tl.load(x + start + i, i < WIDTH).to(tl.float32) / (1 + tl.exp(-tl.load(gate + tl.program_id(0))))
    tl.store(out + start + i, added + tl.load(residual + start + i, i < WIDTH).to(tl.float32), i < WIDTH)


@triton.jit
def gate_input(
    x, norm, projected, embedded, out, layer,
    WIDTH: tl.constexpr, LAYERS: tl.constexpr, GATE: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    own = (row * LAYERS + layer) * WIDTH
    mixed = load_row(projected + own, norm, i, WIDTH, EPS) + load_row(embedded + own, None, i, WIDTH, EPS)
    result = gated(load_row(x + row * WIDTH, None, i, WIDTH, EPS), mixed * 0.70710678, GATE, 0.0, 1.0)
    tl.store(out + row * WIDTH + i, result, i < WIDTH)


@triton.jit
def soft_cap(x, out, WIDTH: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr):
    start, i = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + start + i, i < WIDTH)
    fade = tl.exp(tl.abs(values) * (-2 / CAP))
    # An infinite logit comes from a fault, so it stays visible as NaN.
    capped = tl.where(values < 0, -CAP, CAP) * (1 - fade) / (1 + fade) + (values - values)
    tl.store(out + start + i, capped, i < WIDTH)


@triton.jit
def ragged(
    tokens, seq_lens, start_positions, seq_block_ids, rows, pages, outputs, length, blocks,
    PARTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes the rows and pages of one sequence, for `PrefillRows` or `DecodeRows`."""
    sequence = tl.program_id(0)
    extent, start = tl.load(seq_lens + sequence), 0
    if start_positions is not None:
        start = tl.load(start_positions + sequence)
    for base in range(0, length, BLOCK):
        i = base + tl.arange(0, BLOCK)
        row, inside, live = sequence * length + i, i < length, start + i < extent
        fields = rows + row * ROW_FIELDS
        tl.store(fields + TOKEN, tl.load(tokens + row, inside & live, 0), inside)
        tl.store(fields + POSITION, tl.where(live, start + i, -1), inside)
        tl.store(fields + FIRST_PAGE, sequence * blocks * PARTS, inside)
        tl.store(fields + ADAPTER, -1, inside)
        tl.store(fields + EXTENT, extent, inside)
        tl.store(outputs + row, row, inside)
    for base in range(0, blocks * PARTS, BLOCK):
        j = base + tl.arange(0, BLOCK)
        page = tl.load(seq_block_ids + sequence * blocks + j // PARTS, j < blocks * PARTS)
        tl.store(pages + sequence * blocks * PARTS + j, page * PARTS + j % PARTS, j < blocks * PARTS)


@triton.jit
def feed(rows, tokens, out, fields, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    given = tl.load(rows + i, i < fields, 0)
    tl.store(
        out + i, tl.load(tokens + (-1 - given), (i % ROW_FIELDS == TOKEN) & (given < 0), given), i < fields
    )
