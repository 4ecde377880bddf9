"""Paged attention: split decode attention for single rows, and flash attention for runs of rows.

`S` is a `Shape`. Scores are kept in base 2, and queries carry the softmax scale and the keys' scale.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .numbers import LOG2_E, dot, load_if, narrow, widen
from .rows import EXTENT, FIRST_PAGE, POSITION, ROW_FIELDS, layer_slot, split_layer

#: Below any score. It is finite, so that a row with nothing to see gives zeros rather than NaN.
FLOOR = tl.constexpr(-1e30)


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    #: `head_dim` rounded up to a power of two, and to at least 16.
    padded_dim: int
    rope_dim: int
    layers: int
    page_size: int
    scale: float
    window: int
    eps: float
    kv_scales: int
    #: The largest magnitude that the cache holds, or 0 if that needs no clamp.
    largest: float
    #: The heads of q, and their gates if they have any.
    query_slots: int
    kv_matrices: int
    norms_values: bool
    growth: float
    growth_span: int
    page_parts: int
    cap: float
    sees_ahead: bool
    #: Whether Hopper's prefill runs as clusters of two programs.
    paired: bool = False


@triton.jit
def _rotated(heads, tables, norm, d, S: tl.constexpr):
    """The elements `d` of the head vectors at the pointers `heads`, after their norm and RoPE, in f32."""
    HALF: tl.constexpr = S.rope_dim // 2
    FULL: tl.constexpr = S.rope_dim == S.padded_dim
    turns, partner = d < S.rope_dim, (d + HALF) % S.rope_dim
    own = load_if(heads + d, d < S.head_dim, FULL).to(tl.float32)
    other = tl.load(heads + partner).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1) / S.head_dim + S.eps)[:, None]
        own *= factor * load_if(norm + d, d < S.head_dim, FULL).to(tl.float32)
        other *= factor * tl.load(norm + partner).to(tl.float32)
    cos, sin = tl.load(tables + d % HALF), tl.load(tables + HALF + d % HALF)
    return tl.where(turns, own * cos + tl.where(d < HALF, -other, other) * sin, own)


@triton.jit
def kv_scales(kv_scale, S: tl.constexpr):
    if kv_scale is None:
        return 1.0, 1.0
    else:
        return tl.load(kv_scale), tl.load(kv_scale + (S.kv_scales - 1))


@triton.jit
def own_pages(pages, layer, S: tl.constexpr):
    """The list from the part of a page that has the layer, and the layer's place in that part."""
    if S.page_parts > 1:
        room, index = split_layer(layer, S.layers)
        pages, layer = pages + index // room, layer - index // room * room
    return pages, layer


@triton.jit
def key_offsets(page, position, layer, kv_head, S: tl.constexpr):
    """Locates a token's key. Its value is `kv_heads` planes later."""
    plane = layer_slot(page, layer, S.layers) * (2 * S.kv_heads) + kv_head
    return (plane * S.page_size + position % S.page_size) * S.head_dim


@triton.jit
def _write(qkv, rope, k_norm, kv_scale, pages, cache, row, position, layer, kv_head, d, S: tl.constexpr):
    """Puts keys and values into the cache. Either `kv_head` is a column, or `row` and `position` are."""
    own = (
        qkv
        + (row.to(tl.int64) * (S.query_slots + S.kv_matrices * S.kv_heads) + S.query_slots + kv_head)
        * S.head_dim
    )
    k = _rotated(own, rope + row * S.rope_dim, k_norm, d, S)
    v = tl.load(own + (S.kv_matrices - 1) * S.kv_heads * S.head_dim + d, d < S.head_dim, 0.0).to(tl.float32)
    if S.norms_values:
        v *= tl.rsqrt(tl.sum(v * v, 1) / S.head_dim + S.eps)[:, None]
    k_scale, v_scale = kv_scales(kv_scale, S)
    page = tl.load(pages + position // S.page_size * S.page_parts)
    keys = cache + key_offsets(page, position, layer, kv_head, S) + d
    values = keys + S.kv_heads * S.page_size * S.head_dim
    tl.store(keys, narrow(k / k_scale, cache.dtype.element_ty, S.largest), d < S.head_dim)
    tl.store(values, narrow(v / v_scale, cache.dtype.element_ty, S.largest), d < S.head_dim)


@triton.jit
def query_heads(qkv, row, head, S: tl.constexpr):
    return (
        qkv
        + (
            row.to(tl.int64) * (S.query_slots + S.kv_matrices * S.kv_heads)
            + head * (S.query_slots // S.heads)
        )
        * S.head_dim
    )


@triton.jit
def _gated(result, heads, d, S: tl.constexpr):
    if S.query_slots > S.heads:
        result /= 1 + tl.exp(-tl.load(heads + S.head_dim + d, d < S.head_dim, 0.0).to(tl.float32))
    return result


@triton.jit
def _queries(heads, tables, positions, q_norm, k_scale, cache, d, S: tl.constexpr):
    """Scaled queries, in the type that the cache's values are multiplied in."""
    q = _rotated(heads, tables, q_norm, d, S) * (k_scale * (S.scale * LOG2_E))
    if S.growth_span > 0:
        q *= tl.log((1 + tl.maximum(positions, 0) // S.growth_span).to(tl.float32)) * S.growth + 1
    if cache.dtype.element_ty.primitive_bitwidth == 8:
        return narrow(q, tl.float16, 65504.0)
    else:
        return narrow(q, cache.dtype.element_ty, S.largest)


@triton.jit
def store(
    qkv, rope, rows, pages, q_norm, k_norm, kv_scale, cache, queries, layer,
    S: tl.constexpr, KV_HEADS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Puts a row into the cache. It may also write its scaled `queries`, for Hopper's prefill."""
    row, d = tl.program_id(0), tl.arange(0, S.padded_dim)[None, :]
    position = tl.load(rows + row * ROW_FIELDS + POSITION)
    pages, layer = own_pages(pages + tl.load(rows + row * ROW_FIELDS + FIRST_PAGE), layer, S)
    if queries is not None:
        for first in range(0, S.heads, HEADS):
            head, k_scale = first + tl.arange(0, HEADS)[:, None], kv_scales(kv_scale, S)[0]
            own = query_heads(qkv, row, head, S)
            q = _queries(own, rope + row * S.rope_dim, position, q_norm, k_scale, cache, d, S)
            tl.store(queries + (row.to(tl.int64) * S.heads + head) * S.head_dim + d, q)
    if S.kv_matrices > 0:  # noqa: SIM102
        if position >= 0:
            kv_head = tl.minimum(tl.arange(0, KV_HEADS), S.kv_heads - 1)[:, None]
            _write(qkv, rope, k_norm, kv_scale, pages, cache, row, position, layer, kv_head, d, S)


@triton.jit
def _attend(
    q, positions, lasts, first, best, total, acc, pages, cache, layer, kv_head, start, end,
    S: tl.constexpr, BN: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Folds the keys `start` to `end` into a running softmax. Unless `MASKED`, all rows see all of them.

    `first` is the least of `positions`, and `lasts` has the last position that each row sees.
    """
    FULL: tl.constexpr = S.head_dim == S.padded_dim and not MASKED
    d = tl.arange(0, S.padded_dim)[None, :]
    for base in range(start, end, BN):
        t = base + tl.arange(0, BN)
        # Unused slots may hold NaN, so they are not read at all.
        held = (t < end)[:, None] & (d < S.head_dim)
        if S.window > 0:
            held &= (t > first - S.window)[:, None]
        page = load_if(pages + t // S.page_size * S.page_parts, t < end, not MASKED)
        keys = cache + key_offsets(page, t, layer, kv_head, S)[:, None] + d
        k = load_if(keys, held, FULL)
        v = load_if(keys + S.kv_heads * S.page_size * S.head_dim, held, FULL)
        scores = dot(q, tl.trans(widen(k)), None)
        if S.cap > 0:
            # The scores are in base 2, and so is their cap.
            small = tl.exp2(tl.abs(scores) * (-2 / S.cap))
            scores = tl.where(scores < 0, -S.cap, S.cap) * LOG2_E * (1 - small) / (1 + small)
        if MASKED:
            visible = t[None, :] <= lasts
            if S.window > 0:
                visible &= t[None, :] > positions - S.window
            scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        acc = dot(weights.to(q.dtype), widen(v), acc * fade[:, None])
        best = new_best
    return best, total, acc


@triton.jit
def _empty_softmax(sinks, head, ROWS: tl.constexpr, S: tl.constexpr):
    """A softmax starts with the head's sink: one score, and no value."""
    best, total = tl.full((ROWS,), FLOOR, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        best, total = total + tl.load(sinks + head).to(tl.float32) * LOG2_E, total + 1
    return best, total, tl.zeros((ROWS, S.padded_dim), tl.float32)


@triton.jit
def _is_in_run(rows, row, row_count, position, first_page):
    """Whether there is such a row, and it holds that position of the sequence with `first_page`."""
    exists = (row >= 0) & (row < row_count) & (position >= 0)
    fields = rows + tl.where(exists, row, 0) * ROW_FIELDS
    return exists & (tl.load(fields + POSITION) == position) & (tl.load(fields + FIRST_PAGE) == first_page)


@triton.jit
def own_rows(row_count, ROWS: tl.constexpr):
    """The first row of a program of `decode`, and the row after its last."""
    return tl.program_id(2) * ROWS, tl.minimum((tl.program_id(2) + 1) * ROWS, row_count)


@triton.jit
def take_split(
    tensors, layer, stored, row, stop, member, d,
    S: tl.constexpr, ROWS: tl.constexpr, ALIGNMENT: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Finds the queries and the keys that a program of `decode` takes for the run that starts at `row`.

    `member` is a column that counts the heads of each row in turn. Unless they are already `stored`, the
    program first writes those of its keys and values that are new.
    """
    qkv, rope, rows, pages, q_norm, k_norm, kv_scale, cache = tensors
    GROUP: tl.constexpr = S.heads // S.kv_heads
    split, kv_head, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    position, count = tl.load(rows + row * ROW_FIELDS + POSITION), 1
    first_page = tl.load(rows + row * ROW_FIELDS + FIRST_PAGE)
    for i in tl.static_range(1, ROWS):
        count += (count == i) & (position >= 0) & _is_in_run(rows, row + i, stop, position + i, first_page)
    pages, layer = own_pages(pages + first_page, layer, S)
    later = tl.minimum(member // GROUP, count - 1) if ROWS > 1 else 0
    head, k_scale = kv_head * GROUP + member % GROUP, kv_scales(kv_scale, S)[0]
    own, table = query_heads(qkv, row + later, head, S), rope + (row + later) * S.rope_dim
    q = _queries(own, table, position + later, q_norm, k_scale, cache, d, S)

    oldest = tl.maximum(position + 1 - S.window, 0) // ALIGNMENT * ALIGNMENT if S.window > 0 else 0
    span = tl.cdiv(position + count - oldest, splits * STEP) * STEP
    start = oldest + split * span
    end = tl.minimum(start + span, position + count)
    if S.kv_matrices > 0 and ROWS > 1:
        # The programs of a run's later rows write the same values again, so none waits for another.
        last, shift = end - 1, row - position
        while (last >= start) & _is_in_run(rows, shift + last, stop, last, first_page):
            new = tl.maximum(last - member, start)
            new = tl.where(_is_in_run(rows, shift + new, stop, new, first_page), new, last)
            _write(qkv, rope, k_norm, kv_scale, pages, cache, shift + new, new, layer, kv_head, d, S)
            last -= member.shape[0]
        tl.debug_barrier()
    elif S.kv_matrices > 0:  # noqa: SIM102
        if (stored <= 0) & (start <= position) & (position < end):
            _write(qkv, rope, k_norm, kv_scale, pages, cache, row, position, layer, kv_head, d, S)
            tl.debug_barrier()
    return q, (row + later, head, member < count * GROUP), count, position, start, end, pages, layer


@triton.jit
def store_split(acc, best, total, owners, qkv, sinks, kv_scale, partials, out, d, S: tl.constexpr):
    """Stores what a program of `decode` has found. The first split adds each head's sink to its softmax."""
    row, head, real = owners
    split, splits, factor = tl.program_id(0), tl.num_programs(0), kv_scales(kv_scale, S)[1]
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * LOG2_E, float("-inf"))
        fade, best = tl.exp2(best - tl.maximum(best, sink)), tl.maximum(best, sink)
        factor, total = factor * fade, total * fade + tl.exp2(sink - best)
    total = tl.maximum(total, 1e-30)
    result = _gated(acc * (factor / total), query_heads(qkv, row, head, S), d, S)
    if splits == 1:
        tl.store(out + (row * S.heads + head) * S.head_dim + d, result, real & (d < S.head_dim))
    else:
        partial = partials + ((row * S.heads + head) * splits + split) * (S.padded_dim + 16)
        tl.store(partial + d, result, real)
        tl.store(partial + S.padded_dim, best + tl.log2(total), real)


@triton.jit
def decode(
    qkv, rope, rows, pages, q_norm, k_norm, sinks, kv_scale, cache, partials, out, layer, stored, row_count,
    S: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Attends for `ROWS` rows, with the query heads of one KV head, over one split of the keys.

    Those that continue each other share a pass over the keys.
    """
    member, d = tl.arange(0, GROUP)[:, None], tl.arange(0, S.padded_dim)[None, :]
    row, stop = own_rows(row_count, ROWS)
    left = True
    while left:
        q, owners, count, first, start, end, table, own_layer = take_split(
            (qkv, rope, rows, pages, q_norm, k_norm, kv_scale, cache),
            layer, stored, row, stop, member, d, S, ROWS, BN, BN,
        )  # fmt: skip
        positions = first + (owners[0] - row)
        best, total, acc = _empty_softmax(None, owners[1], GROUP, S)
        best, total, acc = _attend(
            q, positions, positions, first, best, total, acc, table, cache, own_layer, tl.program_id(1),
            start, end, S, BN, True,
        )  # fmt: skip
        store_split(acc, best[:, None], total[:, None], owners, qkv, sinks, kv_scale, partials, out, d, S)
        row += count
        left = (row < stop) & (ROWS > 1)


@triton.jit
def combine(
    partials, out, first, splits,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, MAX_SPLITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Merges a block of one head's splits. Each holds its output and then the log of its softmax's sum.

    `out` has so many heads before the `first` of these.
    """
    head, split = tl.program_id(0), tl.arange(0, MAX_SPLITS)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    partial = partials + (head * splits + split) * (PADDED + 16)
    logs = tl.load(partial + PADDED, split < splits, float("-inf"))
    results = tl.load(partial[:, None] + d[None, :], (split < splits)[:, None], 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (first + head) * WIDTH + d, merged, d < WIDTH)


@triton.jit
def prefill(
    qkv, rope, rows, pages, q_norm, sinks, kv_scale, cache, out, layer, first_row, row_count,
    S: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Attends for `BM` rows of one head, a sequence at a time. Late rows have most keys, so go first."""
    head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    kv_head, cursor = head // (S.heads // S.kv_heads), first_row + tile * BM
    tile_end = tl.minimum(cursor + BM, row_count)
    pages, layer = own_pages(pages, layer, S)
    m, d = cursor + tl.arange(0, BM), tl.arange(0, S.padded_dim)[None, :]
    read = tl.minimum(m, row_count - 1)
    k_scale, v_scale = kv_scales(kv_scale, S)
    own = query_heads(qkv, read[:, None], head, S)
    places = tl.load(rows + read * ROW_FIELDS + POSITION)[:, None]
    q = _queries(own, rope + read[:, None] * S.rope_dim, places, q_norm, k_scale, cache, d, S)
    while cursor < tile_end:
        first = tl.load(rows + cursor * ROW_FIELDS + POSITION)
        first_page = tl.load(rows + cursor * ROW_FIELDS + FIRST_PAGE)
        padding = tl.load(rows + read * ROW_FIELDS + POSITION) < 0
        others = tl.load(rows + read * ROW_FIELDS + FIRST_PAGE) != first_page
        differs = tl.where(first < 0, ~padding, padding | others)
        run_end = tl.minimum(tl.min(tl.where((m > cursor) & differs, m, tile_end)), tile_end)
        end = tl.where(first < 0, 0, first + run_end - cursor)
        positions = (first + m - cursor)[:, None]
        lasts, shared = positions, first + 1
        if S.sees_ahead:
            lasts = tl.load(rows + read * ROW_FIELDS + EXTENT)[:, None] - 1
            shared = tl.load(rows + cursor * ROW_FIELDS + EXTENT)
            end = tl.load(rows + (run_end - 1) * ROW_FIELDS + EXTENT)

        best, total, acc = _empty_softmax(sinks, head, BM, S)
        table = pages + first_page
        if S.window > 0:
            edge = tl.maximum(first + 1 - S.window, 0) // BN * BN
        else:
            edge = shared // BN * BN
            best, total, acc = _attend(
                q, positions, lasts, first, best, total, acc, table, cache, layer, kv_head, 0, edge,
                S, BN, False,
            )  # fmt: skip
        best, total, acc = _attend(
            q, positions, lasts, first, best, total, acc, table, cache, layer, kv_head, edge, end, S, BN, True
        )
        result = _gated(acc * (v_scale / tl.maximum(total, 1e-30))[:, None], own, d, S)
        at = (m.to(tl.int64)[:, None] * S.heads + head) * S.head_dim + d
        tl.store(out + at, result, ((m >= cursor) & (m < run_end))[:, None] & (d < S.head_dim))
        cursor = run_end
