"""A program with its generated names taken out, and the differences between two things."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

#: Stands for a name in a statement's key.
HOLE = "\0"
_TEMPORARY = re.compile(r"""(?<![\w/])(?:/[\w.-]+)*/(?:tmp|var/folders|torchinductor_\w+)/[^\s'"]*""")
_LAYER = re.compile(r"(?<![a-z])(blk|blocks?|layers?|h)([._](?:modules_)?)\d+")


@dataclass(eq=False, slots=True)
class Statement:
    line: int
    #: Such as "torch.aten.mm". Empty if it has none.
    op: str
    #: Its text, with a hole for each name.
    key: str = ""
    #: What was in the holes.
    names: list[str] = field(default_factory=list)
    #: For each hole, the statement that defines the name and which of its names it is. None for a definition.
    sources: list[tuple[Statement, int] | None] = field(default_factory=list)

    def hole(self, name: str, source: tuple[Statement, int] | None = None) -> str:
        self.names.append(name)
        self.sources.append(source)
        return HOLE

    def __str__(self) -> str:
        pieces = zip(self.key.split(HOLE), [*self.names, ""], strict=True)
        return "".join(text + name for text, name in pieces)


@dataclass(eq=False)
class Scope:
    """A function or a kernel. The first scope of a program is its top level."""

    name: str
    #: The name without its numbering.
    stem: str
    statements: list[Statement] = field(default_factory=list)
    #: What a use of the scope's name refers to.
    symbol: Statement = field(default_factory=lambda: Statement(0, ""))


@dataclass
class Difference:
    """A change, with each place where it occurs. The lines show the first."""

    what: str
    places: list[str]
    lines: list[str] = field(default_factory=list)


def without_paths(text: str) -> str:
    return _TEMPORARY.sub("<temporary>", text) if "/" in text else text


def without_layer(text: str) -> str:
    return _LAYER.sub(r"\1\2N", text)
