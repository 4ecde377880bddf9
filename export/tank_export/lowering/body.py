"""Writes the body of an MLIR function."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping

from ..kernels.index import Index, Size


class Body:
    """Lines of MLIR, in which each size is computed once in a scope."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._known: ChainMap[object, str] = ChainMap()
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._known.maps) + text)

    def define(self, text: str) -> str:
        """Writes an op that has one result, and returns its name."""
        name = f"%v{next(self._numbers)}"
        self.line(f"{name} = {text}")
        return name

    def pure(self, text: str) -> str:
        """Defines a value unless the scope has it already."""
        if text not in self._known:
            self._known[text] = self.define(text)
        return self._known[text]

    def index(self, size: Size) -> str:
        if not isinstance(size, Index):
            return self.pure(f"arith.constant {size} : index")
        if not size.operands:
            return size.name
        if size not in self._known:
            self._known[size] = self.pure(f"arith.{size.name} {self.indices(size.operands)} : index")
        return self._known[size]

    def indices(self, sizes: Iterable[Size]) -> str:
        return ", ".join(self.index(size) for size in sizes)

    def i32(self, size: Size) -> str:
        return self.pure(f"arith.index_cast {self.index(size)} : index to i32")

    @contextlib.contextmanager
    def if_positive(self, size: Size) -> Iterator[None]:
        self.line(f"scf.if {self.pure(f'arith.cmpi sgt, {self.indices([size, 0])} : index')} {{")
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.line("}")

    def __str__(self) -> str:
        return "\n".join(self.lines)


class Arguments:
    """SSA values with their types, as a signature and a call spell them."""

    def __init__(self, types: Mapping[str, str]) -> None:
        self.names, self.types = ", ".join(types), ", ".join(types.values())
        self.typed = ", ".join(f"{name}: {type_}" for name, type_ in types.items())


def placed(tensors: Iterable[str]) -> dict[str, str]:
    """A tensor is passed as a buffer and a byte offset."""
    return {k: v for name in tensors for k, v in ((f"%{name}", "!hal.buffer"), (f"%{name}_at", "index"))}
