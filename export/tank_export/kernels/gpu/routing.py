"""Chooses each row's experts, sorts the choices by expert, and sums what the experts gave.

A *choice* is `row * chosen + slot`. A *tile* is three integers: an expert, and the first place and the
length of a run of sorted choices that have it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-(2**31))


class Routing(NamedTuple):
    """The fields of `ops.Routing`, which kernels take as `R`."""

    experts: int
    chosen: int
    scoring: str
    normalized: bool
    groups: int
    chosen_groups: int
    scale: float


@triton.jit
def _ordered(keys):
    """Integers in the order of these floats, and all above `_LOWEST`. So even NaN gives a valid choice."""
    bits = keys.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _ranks(keys, among):
    """How many of those `among` which each key is come before it."""
    place = tl.arange(0, keys.shape[0])
    before = (keys[None, :] > keys[:, None]) | (
        (keys[None, :] == keys[:, None]) & (place[None, :] < place[:, None])
    )
    return tl.sum((before & among).to(tl.int32), 1)


@triton.jit
def route(logits, preference, factors, ids, weights, R: tl.constexpr, BLOCK: tl.constexpr):
    row, e = tl.program_id(0), tl.arange(0, BLOCK)
    real = e < R.experts
    keys = tl.load(logits + row * R.experts + e, real, float("-inf"))
    if R.scoring == "softmax":
        scores = tl.exp(keys - tl.max(keys))
        scores /= tl.sum(scores)
    elif R.scoring == "given":
        scores = keys + tl.sum(tl.where(keys != keys, keys, 0.0))  # A weight that is NaN reaches all.
    else:
        scores = 1 / (1 + tl.exp(-keys))
        scores += 0 * tl.sum(scores)  # A logit that is NaN reaches every weight.
    if preference is not None:
        keys = scores + tl.load(preference + e, real, 0.0).to(tl.float32)
    elif R.groups > 1:
        keys = scores
    order = tl.where(real, _ordered(keys), _LOWEST)
    if R.groups > 1:
        SIZE: tl.constexpr = R.experts // R.groups
        together = e[:, None] // SIZE == e[None, :] // SIZE
        merits = tl.sum(tl.where(together & (_ranks(order, together) < 2)[None, :], keys[None, :], 0.0), 1)
        order = tl.where(_ranks(_ordered(merits), real[None, :]) < R.chosen_groups * SIZE, order, _LOWEST)
        order = tl.where(real, order, _LOWEST)
    slot = tl.full((BLOCK,), -1, tl.int32)
    for i in tl.static_range(R.chosen):
        best = e == tl.min(tl.where(order == tl.max(order), e, BLOCK))
        slot, order = tl.where(best, i, slot), tl.where(best, _LOWEST, order)
    if R.normalized:
        scores /= tl.sum(tl.where(slot >= 0, scores, 0.0)) + 1e-20
    if factors is not None:
        scores *= tl.load(factors + e, real, 0.0).to(tl.float32)
    tl.store(ids + row * R.chosen + slot, e, slot >= 0)
    tl.store(weights + row * R.chosen + slot, scores * R.scale, slot >= 0)


@triton.jit
def sort(
    ids, members, tiles, choices, tile_count,
    EXPERTS: tl.constexpr, BINS: tl.constexpr, BM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program lists the choices of one expert, and its tiles. The last also empties the spare tiles."""
    expert, e, i = tl.program_id(0), tl.arange(0, BINS), tl.arange(0, BLOCK)
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, choices, BLOCK):
        # What lies past the end counts for the last bin, which comes before no expert.
        counts += tl.histogram(tl.load(ids + start + i, start + i < choices, BINS - 1), BINS)
    first = tl.sum(tl.where(e < expert, counts, 0))
    first_tile, end = tl.sum(tl.where(e < expert, (counts + BM - 1) // BM, 0)), first
    for start in range(0, choices, BLOCK):
        own = (tl.load(ids + start + i, start + i < choices, -1) == expert).to(tl.int32)
        tl.store(members + end + tl.cumsum(own, 0) - 1, start + i, own > 0)
        end += tl.sum(own)
    count = tl.where(expert == EXPERTS - 1, tile_count - first_tile, tl.cdiv(end - first, BM))
    for start in range(0, count, BLOCK):
        tile, place = tiles + 3 * (first_tile + start + i), first + (start + i) * BM
        tl.store(tile, expert, start + i < count)
        tl.store(tile + 1, place, start + i < count)
        tl.store(tile + 2, tl.minimum(end - place, BM), start + i < count)


@triton.jit
def mix(terms, weights, residual, out, CHOSEN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if residual is not None:
        total = tl.load(residual + row * WIDTH + i, i < WIDTH).to(tl.float32)
    for slot in tl.static_range(CHOSEN):
        choice = row * CHOSEN + slot
        total += tl.load(weights + choice) * tl.load(terms + choice * WIDTH + i, i < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + i, total, i < WIDTH)
