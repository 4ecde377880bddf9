"""What a plain module takes and returns, and the check of its inputs' shapes."""

from __future__ import annotations

import ast
import functools
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import RequestError

ENTRY_POINT = "forward"
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod,
    ast.FloorDiv: operator.floordiv, ast.Pow: operator.pow, ast.USub: operator.neg, ast.Not: operator.not_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: all, ast.Or: any, "min": min, "max": max,
}  # fmt: skip
#: Python 3.11's `ast.parse` fails if another thread enters it.
_PARSING = threading.Lock()


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: str
    #: A dynamic size is a name from `Signature.sizes`, or a formula such as "2*batch".
    shape: tuple[int | str, ...]
    #: If the values index an embedding table, this is the number of its rows.
    table_rows: int | None = None
    #: If they index an axis of a dynamic size, this is the size's name.
    indexes: str | None = None

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Size:
    """The range of a dynamic size."""

    least: int
    most: int | None

    def __str__(self) -> str:
        return f"at least {self.least}" if self.most is None else f"from {self.least} to {self.most}"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    sizes: dict[str, Size]
    #: The export also assumed these things about the sizes, such as "(tokens % 2) == 0".
    conditions: tuple[str, ...]
    returns_tuple: bool
    #: A module that checks its indices and divisors has one more result, with a count for each error here.
    guards: tuple[str, ...] = ()
    #: The program has only tank's ops, and is compiled as a language model is.
    is_recorded: bool = False

    def check_shapes(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """Returns the dynamic sizes. Compiled code would read out of bounds if a wrong shape passed."""
        sizes: dict[str, int] = {}
        for argument, shape in zip(self.inputs, shapes, strict=True):
            wrong = f"{argument.name} must be {argument}, and has the shape {list(shape)}"
            if len(shape) != len(argument.shape):
                raise RequestError(f"{wrong}.")
            for declared, size in zip(argument.shape, shape, strict=True):
                if isinstance(declared, int):
                    if size != declared:
                        raise RequestError(f"{wrong}.")
                    continue
                name = self._name_in(declared)
                value = sizes.setdefault(name, _solve(declared, name, size))
                if evaluate(declared, sizes) != size:
                    raise RequestError(f"{wrong}, though {name} is {value}.")
                if not self.sizes[name].least <= value <= (self.sizes[name].most or value):
                    raise RequestError(f"{wrong}: {name} must be {self.sizes[name]}.")
        for condition in self.conditions:
            if not evaluate(condition, sizes):
                given = ", ".join(f"{name} is {size}" for name, size in sizes.items())
                raise RequestError(f"The module was exported for {condition}, and {given}.")
        return sizes

    def _name_in(self, formula: str) -> str:
        if formula in self.sizes:
            return formula
        return next(node.id for node in ast.walk(_parse(formula)) if getattr(node, "id", None) in self.sizes)  # type: ignore[attr-defined]


def _solve(formula: str, name: str, size: int) -> int:
    """An input's size is a linear function of one name."""
    offset = evaluate(formula, {name: 0})
    return (size - offset) // (evaluate(formula, {name: 1}) - offset)


@functools.cache
def _parse(formula: str) -> ast.expr:
    with _PARSING:
        return ast.parse(formula, mode="eval").body


def evaluate(formula: str, sizes: Mapping[str, int]) -> int:
    """Integer arithmetic and comparisons, in Python's syntax."""
    if formula in sizes:
        return sizes[formula]

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return sizes[name]
            case ast.UnaryOp(op, operand):
                return _FUNCTIONS[type(op)](value(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _FUNCTIONS[type(op)](value(left), value(right))
            case ast.BoolOp(op, operands):
                return _FUNCTIONS[type(op)](map(value, operands))
            case ast.Call(ast.Name(name), operands):
                return _FUNCTIONS[name](map(value, operands))
        raise KeyError(node)

    try:
        return value(_parse(formula))
    except ZeroDivisionError:
        return 0
    except (KeyError, SyntaxError):
        raise RequestError(f"Cannot evaluate {formula} for the sizes {dict(sizes)}.") from None
