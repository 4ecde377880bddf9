"""Latent attention. All heads read the same cached vectors, so the rows of a product are heads."""

from typing import NamedTuple

import triton
import triton.language as tl

from .attention import FLOOR
from .numbers import LOG2_E, dot, load_row, narrow, widen
from .rows import FIRST_PAGE, POSITION, ROW_FIELDS, layer_slot


class Shape(NamedTuple):
    heads: int
    latent_dim: int
    key_dim: int
    rope_dim: int
    #: `latent_dim` and `rope_dim` rounded up to a power of two, and to at least 16.
    padded_latent: int
    padded_rope: int
    vector_dim: int
    picked: int
    layers: int
    page_size: int
    scale: float
    eps: float
    interleaved: bool
    #: The largest magnitude that the cache holds, or 0 if that needs no clamp.
    largest: float


@triton.jit
def rotated(x, table, r, S: tl.constexpr):
    """The elements `r` of the first of every pair, and then the second."""
    HALF: tl.constexpr = S.rope_dim // 2
    pair = r % HALF
    low = tl.load(x + (2 * pair if S.interleaved else pair)).to(tl.float32)
    high = tl.load(x + (2 * pair + 1 if S.interleaved else HALF + pair)).to(tl.float32)
    cos, sin = tl.load(table + pair), tl.load(table + HALF + pair)
    return tl.where(r < HALF, low * cos - high * sin, tl.where(r < S.rope_dim, high * cos + low * sin, 0.0))


@triton.jit
def held_vector(cache, page, position, layer, S: tl.constexpr):
    slot = layer_slot(page, layer, S.layers) * S.page_size + position % S.page_size
    return cache + slot * S.vector_dim


@triton.jit
def store(kv, norm, rope, rows, pages, kv_scale, cache, layer, S: tl.constexpr):
    row, d, r = tl.program_id(0), tl.arange(0, S.padded_latent), tl.arange(0, S.padded_rope)
    position = tl.load(rows + row * ROW_FIELDS + POSITION)
    if position >= 0:
        page = tl.load(pages + tl.load(rows + row * ROW_FIELDS + FIRST_PAGE) + position // S.page_size)
        held, own = held_vector(cache, page, position, layer, S), kv + row * (S.latent_dim + S.rope_dim)
        latent = load_row(own, norm, d, S.latent_dim, S.eps)
        key = rotated(own + S.latent_dim, rope + row * S.rope_dim, r, S)
        if kv_scale is not None:
            latent, key = latent / tl.load(kv_scale), key / tl.load(kv_scale)
        tl.store(held + d, narrow(latent, cache.dtype.element_ty, S.largest), d < S.latent_dim)
        tl.store(held + S.latent_dim + r, narrow(key, cache.dtype.element_ty, S.largest), r < S.rope_dim)


@triton.jit
def by_head(
    x, weight, out, row_count,
    HEADS: tl.constexpr, K: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """The first `K` of each head's `WIDTH` inputs, by its own matrix.

    `STEPS` is where the first matrix starts, and the distance to the next head, input and output.
    """
    m, n, head = (
        tl.program_id(0) * BM + tl.arange(0, BM),
        tl.program_id(1) * BN + tl.arange(0, BN),
        tl.program_id(2),
    )
    pair, live = (m.to(tl.int64) * HEADS + head)[:, None], (m < row_count)[:, None]
    matrix, y = weight + (head * STEPS[1] + STEPS[0]) + n[None, :] * STEPS[3], tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        a = tl.load(x + pair * WIDTH + k[None, :], live & (k < K)[None, :], 0.0)
        b = tl.load(matrix + k[:, None] * STEPS[2], (k < K)[:, None] & (n < N)[None, :], 0.0)
        y = dot(a, b.to(a.dtype), y)
    tl.store(out + pair * N + n[None, :], y.to(out.dtype.element_ty), live & (n < N)[None, :])


@triton.jit
def operand(x, cache, S: tl.constexpr):
    """Rounds `x` to the type in which the cache's values are multiplied."""
    if cache.dtype.element_ty.primitive_bitwidth == 8:
        return narrow(x, tl.float16, 65504.0)
    else:
        return narrow(x, cache.dtype.element_ty, S.largest)


@triton.jit
def attend(
    q, absorbed, rope, rows, pages, picks, kv_scale, cache, partials, out, layer, first_row, row_count,
    S: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Attends over one split of the keys, for `HEADS` heads of as many rows as fit `BM`.

    With `picks` that is one row, and its keys are those at the picked positions.
    """
    split, splits, tile = tl.program_id(0), tl.num_programs(0), tl.num_programs(2) - 1 - tl.program_id(2)
    place, d, r = (
        tl.arange(0, BM),
        tl.arange(0, S.padded_latent)[None, :],
        tl.arange(0, S.padded_rope)[None, :],
    )
    cursor = first_row + tile * (BM // HEADS)
    tile_end = tl.minimum(cursor + BM // HEADS, row_count)
    m, head = cursor + place // HEADS, tl.program_id(1) * HEADS + place % HEADS
    read = tl.minimum(m, tile_end - 1)
    pair = (read.to(tl.int64) * S.heads + tl.minimum(head, S.heads - 1))[:, None]
    positions, lists = (
        tl.load(rows + read * ROW_FIELDS + POSITION),
        tl.load(rows + read * ROW_FIELDS + FIRST_PAGE),
    )
    held_scale = 1.0 if kv_scale is None else tl.load(kv_scale)
    factor = held_scale * (S.scale * LOG2_E)
    latents = tl.load(absorbed + pair * S.latent_dim + d, d < S.latent_dim, 0.0).to(tl.float32)
    turned = rotated(q + pair * (S.key_dim + S.rope_dim) + S.key_dim, rope + read[:, None] * S.rope_dim, r, S)
    latents, turned = operand(latents * factor, cache, S), operand(turned * factor, cache, S)

    while cursor < tile_end:
        best, total = tl.full((BM,), FLOOR, tl.float32), tl.zeros((BM,), tl.float32)
        acc = tl.zeros((BM, S.padded_latent), tl.float32)
        first_page = tl.load(rows + cursor * ROW_FIELDS + FIRST_PAGE)
        run_end = tl.min(tl.where((read > cursor) & (lists != first_page), read, tile_end))
        last = tl.where((read >= cursor) & (read < run_end), positions, -1)
        if picks is not None:
            last = tl.minimum(last, S.picked - 1)
        length = tl.max(last) + 1
        span = tl.cdiv(length, splits * BN) * BN
        end = tl.minimum((split + 1) * span, length)
        for base in range(split * span, end, BN):
            t = base + tl.arange(0, BN)
            at = t if picks is None else tl.load(picks + cursor.to(tl.int64) * S.picked + t, t < end, 0)
            page = tl.load(pages + first_page + at // S.page_size, t < end, 0)
            held, inside = held_vector(cache, page, at, layer, S)[:, None], (t < end)[:, None]
            latent = widen(tl.load(held + d, inside & (d < S.latent_dim), 0.0))
            key = widen(tl.load(held + S.latent_dim + r, inside & (r < S.rope_dim), 0.0))
            scores = dot(latents, tl.trans(latent), dot(turned, tl.trans(key), None))
            scores = tl.where(t[None, :] <= last[:, None], scores, float("-inf"))
            new_best = tl.maximum(best, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
            total = total * fade + tl.sum(weights, 1)
            acc = dot(weights.to(latents.dtype), latent, acc * fade[:, None])
            best = new_best
        result = acc * (held_scale / tl.maximum(total, 1e-30))[:, None]
        real = ((m >= cursor) & (m < run_end) & (head < S.heads))[:, None]
        if partials is None:
            tl.store(out + pair * S.latent_dim + d, result, real & (d < S.latent_dim))
        else:
            partial = partials + (pair * splits + split) * (S.padded_latent + 16)
            tl.store(partial + d, result, real)
            tl.store(partial + S.padded_latent, (best + tl.log2(tl.maximum(total, 1e-30)))[:, None], real)
        cursor = run_end
