"""How a model writes its tool calls, and the grammar that holds it to that."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..grammars.rules import Rules, json_rule, literal
from ..messages import Function, Json
from ..reply.scanning import Scanner, Wait

#: The JSON types that each parameter of a function may have. Under None, those of any other.
Types = Mapping[str | None, frozenset[str]]
#: Templates that print a value write these, and so models do.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def parameters_of(function: Function) -> Json:
    return (function.parameters or {"properties": {}, "additionalProperties": False}) | {"type": "object"}


def pass_json(scan: Scanner) -> Wait[None]:
    """Emits one value as arguments."""
    if word := (yield from scan.span(r"\w.+-")):
        return scan.emit("arguments", PYTHON_WORDS.get(word, word))
    depth, quoted, escaped = 0, False, False
    while True:
        for at, character in enumerate(scan.held):
            if escaped:
                escaped = False
            elif quoted:
                escaped, quoted = character == "\\", character != '"'
            else:
                quoted = character == '"'
                depth += (character in "{[") - (character in "}]")
            if not quoted and depth <= 0:
                return scan.emit("arguments", scan.take(at + 1))
        scan.emit("arguments", scan.take(len(scan.held)))
        yield


@dataclass(frozen=True)
class Arguments:
    """Arguments as a JSON object. Subclasses write them in other ways."""

    def spell(self, arguments: Any) -> str:
        return to_json(arguments)

    def rule(self, function: Function, rules: Rules) -> str:
        return rules.add(json_rule(parameters_of(function), bool(function.strict)))

    def types(self, function: Function) -> Types:
        """What `read` has to know."""
        return {}

    def read(self, scan: Scanner, types: Types) -> Wait[None]:
        """Emits what `rule` allows, as JSON."""
        return pass_json(scan)


@dataclass(frozen=True)
class CallFormat:
    """A call is `head`, the name, `middle`, the arguments and `tail`. A reply's calls are between
    `opening` and `closing`, with `separator` from one to the next.
    """

    #: How the first call starts. Once a model has written it, it is making a call.
    trigger: str
    head: str
    middle: str
    tail: str
    separator: str = ""
    opening: str = ""
    closing: str = ""
    arguments: Arguments = Arguments()
    #: Whether calls may follow text and each other. If not, a reply is either text or one call.
    tagged: bool = True
    #: A special token that may come before the call.
    lead: str = ""

    @property
    def after_trigger(self) -> str:
        """Up to the first name."""
        return (self.opening + self.head).removeprefix(self.trigger)

    def spell(self, *calls: tuple[str, Any]) -> str:
        """Each is a name and its arguments."""
        each = (
            self.head + name + self.middle + self.arguments.spell(given) + self.tail for name, given in calls
        )
        return self.opening + self.separator.join(each) + self.closing

    def markup(self, names: Iterable[str]) -> list[str]:
        """What no reply without calls may hold. Untagged, a call is told from other JSON by its name."""
        if self.tagged:
            return [self.trigger, *re.findall("<[^<>]+>", self.tail + self.closing)[-1:]]
        heads = [self.head + name + self.middle for name in dict.fromkeys(names) if len(name) <= 128]
        return [self.lead, *heads[:256]] if heads else []

    def rule(
        self,
        rules: Rules,
        functions: Sequence[Function],
        otherwise: str | None,
        several: bool,
        lead: int | None,
    ) -> str:
        """Calls of `functions`. `otherwise` is another answer's rule, "" for any text, or None."""
        trigger = literal(self.trigger)
        named = (
            f"{literal(each.name + self.middle)} {self.arguments.rule(each, rules)}" for each in functions
        )
        call = rules.add(f"({' | '.join(named)}) {literal(self.tail)}")
        first, answer = trigger if lead is None else f"<[{lead}]>? {trigger}", ""
        if otherwise:
            answer = f" | {rules.add(otherwise)}"
        elif otherwise is not None and self.tagged:
            first, answer = rules.add(f"TEXT {trigger}", lazy=True), " | TEXT"
        elif otherwise is not None:
            rules.lines.append(f"PLAIN: TEXT & ~({trigger} TEXT)")
            answer = " | PLAIN"
        more = f"({literal(self.separator + self.head)} {call})*" if several and self.tagged else ""
        return rules.add(
            f"{first} {literal(self.after_trigger)} {call} {more} {literal(self.closing)}{answer}"
        )
