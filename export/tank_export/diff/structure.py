"""A program with its generated names taken out, and the differences between two things."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

#: This stands for a name in a statement's key.
HOLE = "\0"
_TEMPORARY = re.compile(r"""(?<![\w/])(?:/[\w.-]+)*/(?:tmp|var/folders|torchinductor_\w+)/[^\s'"]*""")
_LAYER = re.compile(r"(?<![a-z])(blk|blocks?|layers?|h)([._](?:modules_)?)\d+")


@dataclass(eq=False, slots=True)
class Statement:
    line: int
    #: An op is named like "torch.aten.mm". A statement without one has an empty name.
    op: str
    #: The key is the statement's text, with a hole for each name. `names` has what was in the holes.
    key: str = ""
    names: list[str] = field(default_factory=list)
    #: A hole's source is the statement that defines its name, and the hole there. A definition has None.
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
    #: The stem is the name without its numbering.
    stem: str
    statements: list[Statement] = field(default_factory=list)
    #: A use of the scope's name has this statement as its source.
    symbol: Statement = field(default_factory=lambda: Statement(0, ""))


@dataclass
class Difference:
    """A change, with each place where it occurs. The lines show the first."""

    what: str
    places: list[str]
    lines: list[str] = field(default_factory=list)


def clipped(text: str, start: int, length: int) -> str:
    """Returns `length` characters from `start`, with dots on each side where text was left out."""
    before = "..." if text[:start].strip() else ""
    after = "..." if len(text) > start + length else ""
    return before + text[start : start + length].strip() + after


def without_paths(text: str) -> str:
    return _TEMPORARY.sub("<temporary>", text) if "/" in text else text


def without_layer(text: str) -> str:
    return _LAYER.sub(r"\1\2N", text)
