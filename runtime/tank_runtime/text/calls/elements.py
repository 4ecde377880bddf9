"""Arguments as elements, whose strings have no quotes. Only the function's schema tells "1" from 1."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from ...errors import RequestError
from ..grammars.branches import Branch
from ..grammars.rules import Rules, either, literal
from ..grammars.schemas import References, keyword, member_schemas, to_json
from ..grammars.validation import Validator
from ..messages import Function, Json
from ..reply.scanning import Scanner, Wait
from .arguments import PYTHON_WORDS
from .pairs import PairRules, Pairs
from .raw_strings import escaped, raw_string_terminal

#: One value of each type that is not a string.
_OTHER_TYPES: list[Any] = [None, True, 0, 0.5, [], {}]
NOT_JSON = object()
_BLANKS = r" \t\r\n"
#: A reply is read where it can hold up others. A schema that takes more steps counts as allowing anything.
_MOST_STEPS = 3000


@dataclass(frozen=True)
class Elements(Pairs):
    def spell_value(self, value: Any) -> str:
        return value if isinstance(value, str) else to_json(value)

    def rules_class(self) -> type[PairRules]:
        return ElementRules

    def after_key(self) -> str:
        """The body of a terminal for what comes between a key and its value."""
        return literal(self.between)

    def any_arguments(self, functions: list[Function], rules: Rules, tail: str) -> str:
        """A value may hold its own closing tag, as XML may. It ends only where the call goes on."""
        key = rules.terminal(f"{self.key_terminal(functions)} {self.after_key()}")
        value = f"TEXT {literal(self.after)} /[{_BLANKS}]*/"
        inner, last = (rules.lazy(f"{value} {literal(following)}") for following in (self.before, self.end))
        pairs = f"{literal(self.before)} {key} ({inner} {key})* {last}"
        return rules.add(f"({pairs} | {literal(self.end)}) {literal(tail.removeprefix(self.end))}")

    def read_value(self, scan: Scanner, key: str, function: Function, odd_keys: list[str]) -> Wait[None]:
        parameter = _Parameter(function.parameters or {}, key)
        if parameter.is_always_text():
            return (yield from self.pass_text(scan))
        text = yield from self.take_value(
            scan, lambda text: function.strict and decoded(text) is NOT_JSON and not parameter.fits(text)
        )
        return scan.emit("arguments", parameter.as_json(text))

    def pass_text(self, scan: Scanner) -> Wait[None]:
        """Emits a value as a JSON string while it arrives."""
        scan.emit("arguments", '"')
        while True:
            yield from scan.pass_before([self.after], "arguments", escaped)
            if (yield from self._takes_closing_tag(scan)):
                return scan.emit("arguments", '"')
            scan.emit("arguments", escaped(scan.take(1)))

    def take_value(self, scan: Scanner, is_inside_json: Callable[[str], bool | None]) -> Wait[str]:
        """Returns a whole value. A strict grammar follows JSON, so it may have let a tag into a string."""
        text = ""
        while True:
            text += yield from scan.until(self.after)
            scan.held = self.after + scan.held
            if not is_inside_json(text) and (yield from self._takes_closing_tag(scan)):
                return text
            text += scan.take(1)

    def _takes_closing_tag(self, scan: Scanner) -> Wait[bool]:
        """Moves past the closing tag that comes next, if another element or the call's end follows it."""
        tag = scan.take(len(self.after))
        blanks = yield from scan.span(_BLANKS)
        if (yield from scan.sees_any([self.before, self.end])):
            return True
        scan.held = tag + blanks + scan.held
        return False


class ElementRules(PairRules):
    def options(self, branches: list[Branch]) -> list[str]:
        after = self.pairs.after
        texts = [raw_string_terminal(each, after) for each in branches if each.type == "string"]
        if "TEXT" in texts:
            return [self.rules.lazy(f"TEXT {literal(after)}")]
        options = []
        for branch in branches:
            if branch.type == "string":
                continue
            # In a terminal of its own, `null` would be lost to the lexer while it may still begin a string.
            if terminal := self.terminal(branch):
                texts.append(terminal)
            elif rule := self.branch(branch):
                options.append(f"{rule} {literal(after)}")
        if any(texts):
            options.append(self.rules.lazy(f"{either(filter(None, texts))} {literal(after)}"))
        return options


def as_json(text: str) -> str:
    """Some templates write `True`, `False` and `None` as Python does."""
    return PYTHON_WORDS.get(text.strip(), text)


def decoded(text: str) -> Any:
    try:
        return msgspec.json.decode(as_json(text))
    except (msgspec.DecodeError, RecursionError):
        return NOT_JSON


class _Parameter:
    """What a function's schema says of one key. Unless the function is strict, that may be nonsense."""

    def __init__(self, parameters: Json, key: str) -> None:
        self._references, self._key = References(parameters), key
        self._found: dict[int, Json | None] = {}
        self._schema: Json | None = None
        self._count_steps = Validator(self._references, most_steps=_MOST_STEPS).count_steps
        with contextlib.suppress(RequestError, RecursionError):
            self._schema = self._find(parameters)

    def is_always_text(self) -> bool:
        return self.fits("", only_types=True) and not any(self.fits(v, only_types=True) for v in _OTHER_TYPES)

    def as_json(self, text: str) -> str:
        """Reads `text` as JSON unless only the string fits the schema, or failing that its types."""
        value = decoded(text)
        if value is NOT_JSON or isinstance(value, str) or (text != text.strip() and self.fits(text)):
            return to_json(text)
        for only_types in (False, True):
            if self.fits(value, only_types):
                break
            if self.fits(text, only_types):
                return to_json(text)
        return as_json(text)

    def fits(self, value: Any, only_types: bool = False) -> bool:
        try:
            return Validator(self._references, only_types, _MOST_STEPS).fits(self._schema, value)
        except (RequestError, RecursionError):
            return True

    def _find(self, schema: Any) -> Json | None:
        """Returns a schema for the key's value, or None if `schema` says nothing of that key."""
        if not isinstance(schema, dict):
            return None
        if id(schema) not in self._found:
            self._count_steps(schema)
            self._found[id(schema)] = None  # A schema may refer to itself.
            inner = keyword(schema, "allOf", list, [])
            if "$ref" in schema:
                inner = [*inner, self._references.target(schema)]
            terms = [*member_schemas(schema, self._key), *map(self._find, inner)]
            for name in ("anyOf", "oneOf"):
                if options := list(filter(None, map(self._find, keyword(schema, name, list, [])))):
                    terms.append({"anyOf": options})
            terms = [each for each in terms if isinstance(each, dict)]
            self._found[id(schema)] = {"allOf": terms} if terms else None
        return self._found[id(schema)]
