"""Grammars in llguidance's dialect of Lark."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ...errors import RequestError
from ..messages import Structure

#: With free whitespace, a model that is unsure what to write can go on writing blanks.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
#: In one object. llguidance takes time with the square of their number.
_MOST_PROPERTIES = 5000


class Rules:
    """A grammar that is being written. It has `TEXT`, which is any text."""

    def __init__(self) -> None:
        self.lines = ["TEXT: /(?s:.*)/"]
        self._names: dict[Hashable, str] = {}

    def add(self, body: str, lazy: bool = False) -> str:
        """The name of a rule with this body. A `lazy` one is a terminal that ends as soon as it can."""
        return self.shared(body, lambda: body, lazy)

    def shared(self, key: Hashable, body: Callable[[], str], lazy: bool = False) -> str:
        """As `add`, for a rule that may hold itself."""
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self.lines.append(f"{name}{'[lazy]' * lazy}: {body()}")
        return self._names[key]

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/" if pattern else '""'


def structure_rule(wanted: Structure) -> str:
    """The body of a rule."""
    given = [wanted.json, wanted.json_object or None, wanted.regex, wanted.choice, wanted.grammar]
    if sum(each is not None for each in given) != 1:
        raise RequestError(
            "An answer takes exactly one constraint: a schema, a regex, a choice or a grammar."
        )
    if wanted.regex is not None:
        return regex(wanted.regex)
    if wanted.choice is not None:
        return " | ".join(map(literal, wanted.choice))
    if wanted.grammar is not None:
        try:
            return f"%lark {{\n{any_to_lark(wanted.grammar)}\n}}"
        except Exception as error:  # The library raises nothing narrower.
            raise RequestError(f"The grammar is neither GBNF nor Lark with a `start` rule: {error}") from None
    try:
        schema = json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json
    except ValueError as error:
        raise RequestError(f"The schema is not JSON: {error}.") from None
    if not (wanted.json_object or isinstance(schema, dict)):
        raise RequestError("The schema must be a JSON object.")
    return json_rule({"type": "object"} if schema is None else schema)


def json_rule(schema: dict[str, Any], strict: bool = True) -> str:
    """A rule for JSON that fits `schema`. Unless `strict`, keywords that cannot be enforced are skipped."""
    unseen: list[Any] = [schema]
    while unseen:
        if isinstance(value := unseen.pop(), list):
            unseen += value
        elif isinstance(value, dict):
            unseen += value.values()
            if isinstance(named := value.get("properties"), dict) and len(named) > _MOST_PROPERTIES:
                limit = f"An object in a schema may have {_MOST_PROPERTIES:,} properties"
                raise RequestError(f"{limit}, not {len(named):,}. Send a simpler schema.")
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": not strict}})
