"""Accepting proposed tokens."""

import triton
import triton.language as tl


@triton.jit
def accept(
    values,
    sources,
    proposals,
    tokens,
    out,
    count,
    MOST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first, ahead = tl.load(sources + i, i < count, -1)[:, None], tl.arange(0, WIDTH)[None, :]
    wanted = (first >= 0) & (ahead < MOST)
    proposed, drawn = (
        tl.load(proposals + first + ahead, wanted, -1),
        tl.load(tokens + first + ahead, wanted, 0),
    )
    accepted = tl.min(tl.where((proposed == drawn) & (proposed >= 0), MOST, ahead), 1)
    value = tl.load(values + i, i < count, 0)
    tl.store(out + i, tl.where(value < 0, value - accepted, value + accepted), i < count)
