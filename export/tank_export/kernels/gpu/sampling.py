"""Sampling, scores and constraints, one program a row. `ops.sampling` defines the ranks and the noise."""

import triton
import triton.language as tl

from sharktank_like.ops import sampling

RANK_STEPS = tl.constexpr(sampling.RANK_STEPS)
RANK_BITS = tl.constexpr(sampling.RANK_BITS)
LAST_RANK = tl.constexpr(2**sampling.RANK_BITS - 1)
LOWEST = tl.constexpr(float("-inf"))


@triton.jit
def _mix(x):
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _gumbel(stream, ids):
    uniform = tl.minimum(((_mix(stream + _mix(ids)) >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -tl.log(tl.where(uniform < 2.0**-10, uniform * (1 + uniform / 2), -tl.log(1 - uniform)))


@triton.jit
def _rank(scaled):
    return tl.minimum(-scaled * RANK_STEPS, LAST_RANK).to(tl.int32)


@triton.jit
def _totals(values, count, limit, step, MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The number or the mass of the candidates whose rank is at most `limit`, and one and two steps more."""
    first = tl.zeros((BLOCK,), tl.float32)
    second, third = first, first
    for base in range(0, count, BLOCK):
        i = base + tl.arange(0, BLOCK)
        scaled = tl.load(values + i, i < count, LOWEST)
        beyond, share = _rank(scaled) - limit, tl.where(i < count, tl.exp(scaled) if MASS else 1.0, 0.0)
        first += tl.where(beyond <= 0, share, 0.0)
        second += tl.where(beyond <= step, share, 0.0)
        third += tl.where(beyond <= 2 * step, share, 0.0)
    return tl.sum(first), tl.sum(second), tl.sum(third)


@triton.jit
def _threshold(values, count, goal, MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The smallest rank at which the total reaches `goal`, two bits at a time."""
    found = 0 * count
    step = found + (LAST_RANK + 1)
    for _ in range(RANK_BITS // 2):
        step >>= 2
        totals = _totals(values, count, found + step - 1, step, MASS, BLOCK)
        for i in tl.static_range(3):
            found += tl.where(totals[i] < goal, step, 0)
    return found


@triton.jit
def _scan(logits, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The best logit and its id, in each of `BLOCK` interleaved lanes and in all, and the softmax's sum."""
    lanes, ids, sums = (
        tl.full((BLOCK,), -3e38, tl.float32),
        tl.zeros((BLOCK,), tl.int32),
        tl.zeros((BLOCK,), tl.float32),
    )
    for base in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=4):
        i = base + tl.arange(0, BLOCK)
        values = tl.load(logits + i, i < VOCAB, LOWEST)
        better, fade = values > lanes, tl.exp(-tl.abs(values - lanes))
        sums = tl.where(better, sums * fade + 1, sums + fade)
        ids, lanes = tl.where(better, i, ids), tl.where(better, values, lanes)
    top = tl.max(lanes)
    token = tl.min(tl.where(lanes == top, ids, VOCAB - 1))
    return lanes, ids, top, token, tl.sum(sums * tl.exp(lanes - top))


@triton.jit
def sample(
    logits, temperature_top_p, top_k_seed, values, ids, tokens, logprobs,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Lists the few tokens that can pass top-k and top-p in `values` and `ids`, and searches that list."""
    row = tl.program_id(0).to(tl.int64)
    logits, values, ids = logits + row * VOCAB, values + row * VOCAB, ids + row * VOCAB
    temperature, top_p = tl.load(temperature_top_p + row * 2), tl.load(temperature_top_p + row * 2 + 1)
    top_k = tl.load(top_k_seed + row * 4)
    lanes, _ids, top, token, total = _scan(logits, VOCAB, BLOCK)
    if temperature > 0:
        has_k = (top_k > 0) & (top_k < VOCAB)
        limit = LAST_RANK + 0 * top_k
        if has_k:
            # The k-th best lane is no better than the k-th best token.
            lane_ranks, limit = _rank((lanes - top) / temperature), 0 * top_k
            step = limit + LAST_RANK + 1
            for _ in range(RANK_BITS):
                step >>= 1
                trial = limit + step
                limit = tl.where(tl.sum((lane_ranks < trial).to(tl.int32)) < top_k, trial, limit)
        elif top_p < 1:
            # All the tokens below this together have less than 1 - top_p of the mass.
            limit = _rank(tl.log((1 - top_p) / VOCAB))
        count, masses = 0, tl.zeros((BLOCK,), tl.float32)
        for base in range(0, VOCAB, BLOCK):
            i = base + tl.arange(0, BLOCK)
            scaled = (tl.load(logits + i, i < VOCAB, LOWEST) - top) / temperature
            masses += tl.exp(scaled)
            keep = (i < VOCAB) & (_rank(scaled) <= limit)
            at = count + tl.cumsum(keep.to(tl.int32)) - 1
            tl.store(values + at, scaled, keep)
            tl.store(ids + at, i, keep)
            count += tl.sum(keep.to(tl.int32))
        tl.debug_barrier()
        mass = tl.sum(masses)
        if has_k:
            limit = _threshold(values, count, top_k, False, BLOCK)
            mass = _totals(values, count, limit, 0, True, BLOCK)[0]
        if top_p < 1:
            limit = tl.minimum(limit, _threshold(values, count, top_p * mass, True, BLOCK))

        stream = _mix(tl.load(top_k_seed + row * 4 + 1))
        stream = _mix(stream ^ tl.load(top_k_seed + row * 4 + 2).to(tl.uint32))
        stream = _mix(stream ^ tl.load(top_k_seed + row * 4 + 3).to(tl.uint32))
        best, winners = tl.full((BLOCK,), LOWEST, tl.float32), token + tl.zeros((BLOCK,), tl.int32)
        for base in range(0, count, BLOCK):
            j = base + tl.arange(0, BLOCK)
            listed, names = tl.load(values + j, j < count, LOWEST), tl.load(ids + j, j < count, 0)
            scores = tl.where(_rank(listed) <= limit, listed + _gumbel(stream, names), LOWEST)
            winners, best = tl.where(scores > best, names, winners), tl.maximum(scores, best)
        token = tl.min(tl.where(best == tl.max(best), winners, VOCAB - 1))
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.load(logits + token) - top - tl.log(total))


@triton.jit
def score(
    logits, tokens, best, scores,
    VOCAB: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Each round takes the best of the lanes. That lane then puts up the next of its `DEPTH` logits."""
    row = tl.program_id(0).to(tl.int64)
    logits, best, scores = logits + row * VOCAB, best + row * TOP, scores + row * (1 + TOP)
    lanes, ids, top, token, total = _scan(logits, VOCAB, BLOCK)
    tl.store(scores, tl.load(logits + tl.load(tokens + row)) - top - tl.log(total))
    value = top
    for place in range(TOP):
        tl.store(best + place, token)
        tl.store(scores + 1 + place, value - top - tl.log(total))
        i = token % BLOCK + BLOCK * tl.arange(0, DEPTH)
        others = tl.load(logits + i, i < VOCAB, LOWEST)
        others = tl.where((others < value) | ((others == value) & (i > token)), others, LOWEST)
        following, won = tl.max(others), tl.arange(0, BLOCK) == token % BLOCK
        lanes = tl.where(won, following, lanes)
        ids = tl.where(won, tl.min(tl.where(others == following, i, VOCAB - 1)), ids)
        value = tl.max(lanes)
        token = tl.min(tl.where(lanes == value, ids, VOCAB - 1))


@triton.jit
def constrain(logits, tokens, edits, mask, out, edit_count, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    out += row * VOCAB
    for base in range(0, VOCAB, BLOCK):
        i = base + tl.arange(0, BLOCK)
        allowed = (tl.load(mask + row * tl.cdiv(VOCAB, 32) + i // 32, i < VOCAB, 0) >> (i % 32)) & 1
        tl.store(
            out + i, tl.where(allowed != 0, tl.load(logits + row * VOCAB + i, i < VOCAB), LOWEST), i < VOCAB
        )
    tl.debug_barrier()
    for base in range(0, edit_count, BLOCK):
        j = base + tl.arange(0, BLOCK)
        edit = row * edit_count + j
        token = tl.load(tokens + edit, j < edit_count, -1)
        listed = token >= 0
        value, penalty = tl.load(out + token, listed, 0.0), tl.load(edits + 2 * edit, listed, 1.0)
        amount = tl.load(edits + 2 * edit + 1, listed, 0.0)
        tl.store(out + token, tl.where(value > 0, value / penalty, value * penalty) + amount, listed)


@triton.jit
def trim(logits, reach, out, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    first, best = tl.program_id(0).to(tl.int64) * VOCAB, tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        best = tl.maximum(best, tl.load(logits + first + ids, ids < VOCAB, float("-inf")))
    least = tl.max(best) - tl.load(reach + tl.program_id(0))
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(logits + first + ids, ids < VOCAB)
        tl.store(out + first + ids, tl.where(values < least, float("-inf"), values), ids < VOCAB)
