"""Integer arithmetic on sizes that are known only at run time.

A plan computes its grids and scratch sizes with ordinary operators. On ints that gives ints; on an `Index`
it gives an expression, which is later written out as MLIR.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

Size: TypeAlias = "int | Index"


@dataclass(frozen=True)
class Index:
    """An SSA value such as "%rows" if it has no operands, or else an `arith` op on two."""

    name: str
    operands: tuple[Size, ...] = ()

    def __post_init__(self) -> None:
        # Offsets are long chains of sums, and hashing one anew each time would walk all of it.
        object.__setattr__(self, "_hash", hash((self.name, self.operands)))

    def __hash__(self) -> int:
        return self._hash  # type: ignore[attr-defined]

    def __bool__(self) -> bool:
        raise TypeError("A run-time size has no truth value. Branch with Recorder.when.")

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else Index("addi", (self, other))

    def __sub__(self, other: Size) -> Size:
        return Index("subi", (self, other))

    def __rsub__(self, other: Size) -> Size:
        return Index("subi", (other, self))

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else Index("muli", (self, other))

    def __floordiv__(self, other: Size) -> Size:
        return self if other == 1 else Index("divsi", (self, other))

    def __rfloordiv__(self, other: Size) -> Size:
        return Index("divsi", (other, self))

    __radd__, __rmul__ = __add__, __mul__


def _binary(name: str, on_ints: Callable[[Any, Any], int]) -> Callable[[Size, Size], Size]:
    def apply(a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return on_ints(a, b)
        return a if a == b else Index(name, (a, b))

    return apply


smaller, larger = _binary("minsi", min), _binary("maxsi", max)


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + (divisor - 1)) // divisor


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def product(sizes: tuple[Size, ...]) -> Size:
    """The static factors are folded first, so equal shapes give equal expressions."""
    total: Size = 1
    for size in sorted(sizes, key=lambda size: isinstance(size, Index)):
        total = operator.mul(total, size)
    return total


def within(size: Size, above: int, up_to: int | None) -> Size:
    """Positive if `above < size <= up_to`."""
    return size - above if up_to is None else smaller(size - above, up_to + 1 - size)
