"""Writes grammars in llguidance's dialect of Lark.

A *terminal* is a regular expression, which llguidance's lexer matches. The lexer is greedy and never goes
back, so of two terminals that may come next, the shorter is lost if the longer can take one more byte.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable

from llguidance import regex_to_lark


class Rules:
    """A grammar that is being written. It has the terminal `TEXT`, which is any text."""

    def __init__(self) -> None:
        self._lines = ["TEXT: /(?s:.*)/"]
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()

    def new_name(self) -> str:
        """Names a rule before `define` gives it a body, so that the body can refer to it."""
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def add(self, body: str) -> str:
        """Returns the name of a rule with this body."""
        return self._shared("rule_{}", "", body)

    def terminal(self, body: str) -> str:
        """Returns the name of a terminal with this body."""
        return self._shared("TERMINAL_{}", "", body)

    def lazy(self, body: str) -> str:
        """Returns the name of a terminal that ends at its first match, and ends all others with it."""
        return self._shared("lazy_{}", "[lazy]", body)

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _shared(self, template: str, options: str, body: str) -> str:
        if (template, body) not in self._names:
            name = self._names[template, body] = template.format(next(self._numbers))
            self.define(name + options, body)
        return self._names[template, body]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str, ascii_classes: str = "") -> str:
    """`ascii_classes` has the letters of the classes, such as `\\d`, that match only ASCII."""
    return f"/{regex_to_lark(pattern, ascii_classes)}/" if pattern else '""'


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
