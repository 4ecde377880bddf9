"""Parsers of a text that arrives in pieces. Each is a generator that yields when it needs more."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Literal, TypeVar

#: A "call" holds a function's name, and the "arguments" after it are its JSON, in any number of parts.
Kind = Literal["text", "thought", "call", "arguments"]
Part = tuple[Kind, str]
T = TypeVar("T")
Wait = Generator[None, None, T]


class Scanner:
    """No method decides before it has enough text, so where the pieces are cut makes no difference."""

    def __init__(self, parse: Callable[[Scanner], Wait[None]]) -> None:
        self.held = ""
        #: If the text ends here, what is held is emitted as this kind. With None it is dropped.
        self.kind_at_end: Kind | None = "text"
        self.parts: list[Part] = []
        self._parser = parse(self)

    def push(self, text: str, final: bool) -> list[Part]:
        self.held += text
        next(self._parser, None)
        if final and self.kind_at_end:
            self.emit(self.kind_at_end, self.take(len(self.held)))
        parts, self.parts = self.parts, []
        return parts

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.parts.append((kind, text))

    def take(self, count: int) -> str:
        text, self.held = self.held[:count], self.held[count:]
        return text

    def sees(self, literal: str) -> Wait[bool]:
        """Whether `literal` comes next."""
        while len(self.held) < len(literal) and literal.startswith(self.held):
            yield
        return self.held.startswith(literal)

    def takes(self, literal: str) -> Wait[bool]:
        """Moves past `literal` if it comes next, and returns whether it did."""
        if found := (yield from self.sees(literal)):
            self.take(len(literal))
        return found

    def span(self, characters: str) -> Wait[str]:
        """Takes the run of `characters`, a regex's class, that comes next. It waits for the run to end."""
        while not (other := re.search(f"[^{characters}]", self.held)):
            yield
        return self.take(other.start())

    def sees_any(self, literals: Iterable[str]) -> Wait[str | None]:
        """Returns the first of `literals` that comes next, if any does."""
        for literal in literals:
            if (yield from self.sees(literal)):
                return literal
        return None

    def until(self, end: str) -> Wait[str]:
        """Returns what comes before `end`, and moves past both."""
        searched = 0
        while self.held.find(end, searched) < 0:
            searched = max(0, len(self.held) - len(end))
            yield
        text, _, self.held = self.held.partition(end)
        return text

    def pass_before(
        self, ends: Sequence[str], kind: Kind, edit: Callable[[str], str] = str, trim: bool = False
    ) -> Wait[str]:
        """Emits text as it comes, up to the first of `ends`, and returns that one. It stays held.

        With `trim`, the blanks before it stay held too.
        """
        while True:
            at, end = min((_start_of(end, self.held), end) for end in ends)
            found, text = self.held.startswith(end, at), self.held[:at]
            self.emit(kind, edit(self.take(len(text.rstrip() if trim else text))))
            if found:
                return end
            yield

    def pass_until(
        self, end: str, kind: Kind, edit: Callable[[str], str] = str, trim: bool = False
    ) -> Wait[None]:
        """As `pass_before`, but it moves past `end`, and drops the blanks that `trim` has held."""
        yield from self.pass_before([end], kind, edit, trim)
        yield from self.until(end)

    def pass_all(self) -> Wait[None]:
        while True:
            self.emit("text", self.take(len(self.held)))
            yield


def _start_of(end: str, text: str) -> int:
    """Where `end` starts in `text`, or may turn out to once more has come. Otherwise the length of `text`."""
    if (at := text.find(end)) >= 0:
        return at
    starts = range(max(0, len(text) - len(end) + 1), len(text))
    return next((at for at in starts if end.startswith(text[at:])), len(text))
