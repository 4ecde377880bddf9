"""Parsers of a text that arrives in pieces. Each is a generator that yields when it needs more."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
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
        #: What the held text is, should no more come. With None it is dropped.
        self.rest: Kind | None = "text"
        self.parts: list[Part] = []
        self._parser = parse(self)

    def push(self, text: str, final: bool) -> list[Part]:
        self.held += text
        next(self._parser, None)
        if final and self.rest:
            self.emit(self.rest, self.take(len(self.held)))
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
        """As `sees`, and moves past it."""
        if found := (yield from self.sees(literal)):
            self.take(len(literal))
        return found

    def span(self, characters: str) -> Wait[str]:
        """Takes as many of a regex's class of characters as come next, once another has followed them."""
        while not (other := re.search(f"[^{characters}]", self.held)):
            yield
        return self.take(other.start())

    def until(self, end: str) -> Wait[str]:
        """What comes before `end`. It moves past both."""
        while end not in self.held:
            yield
        text, _, self.held = self.held.partition(end)
        return text

    def pass_until(
        self, end: str, kind: Kind, edit: Callable[[str], str] = str, trim: bool = False
    ) -> Wait[None]:
        """As `until`, but emits the text as it comes. `trim` leaves out the blanks before `end`."""
        while end not in (held := self.held):
            starts = range(max(0, len(held) - len(end) + 1), len(held))
            settled = held[: next((at for at in starts if end.startswith(held[at:])), len(held))]
            self.emit(kind, edit(self.take(len(settled.rstrip() if trim else settled))))
            yield
        text = yield from self.until(end)
        self.emit(kind, edit(text.rstrip() if trim else text))

    def pass_all(self) -> Wait[None]:
        while True:
            self.emit("text", self.take(len(self.held)))
            yield
