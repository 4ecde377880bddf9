"""A kernel for a product, with its tile."""

from __future__ import annotations

from typing import Literal, NamedTuple

from sharktank_like.ops import Linear

#: The UPPER_CASE constants of a kernel, with `WARPS` and `STAGES` for Triton.
Tile = dict[str, int]


class Choice(NamedTuple):
    #: The last four are in Gluon. "widened" first decodes the matrix into scratch memory.
    kernel: Literal["matvec", "matmul", "widened", "few_rows", "many_rows", "blocks", "paired"]
    tile: Tile


#: Each choice is keyed by the most rows that it takes, in ascending order. None is any number.
Choices = dict[int | None, Choice]


def power_below(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)


def is_narrow(op: Linear) -> bool:
    """So few columns, as a router has, make enough programs only with the smallest tiles."""
    return sum(op.out_features) <= 256
