"""The arguments of a call, written as a JSON object."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...errors import RequestError
from ..grammars.json_rules import JsonRules
from ..grammars.rules import Rules, literal, regex
from ..grammars.schemas import to_json
from ..messages import FieldError, Function, Json
from ..reply.scanning import Scanner, Wait

#: Templates that print a value write these, and so models do.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
#: They are limited because a model that is unsure what to write could go on writing them.
_BLANKS = r"[ \t\r\n]{0,64}"
_ANY_OBJECT: Json = {"type": "object"}
_NO_PARAMETERS: Json = {"type": "object", "additionalProperties": False}


class SpacedJsonRules(JsonRules):
    """JSON with any blanks. Denied the line break that it wanted, a model might close the object instead."""

    def punctuation(self, character: str) -> str:
        before = "" if character in "{[" else _BLANKS
        after = "" if character in "}]" else _BLANKS
        return self.rules.terminal(regex(f"{before}[\\{character}]{after}"))


def pass_json(scan: Scanner) -> Wait[None]:
    """Emits one JSON value as arguments."""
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
    """Writes, constrains and reads arguments as a JSON object. Subclasses have other notations."""

    def spell(self, arguments: Any) -> str:
        return to_json(arguments)

    def rules(self, functions: list[Function], rules: Rules, tail: str = "") -> list[str]:
        """Returns a rule for each function's arguments and `tail`. Those that are not strict share one."""
        shared = self.any_arguments([each for each in functions if not each.strict], rules, tail)
        return [self._strict_arguments(each, rules, tail) if each.strict else shared for each in functions]

    def any_arguments(self, functions: list[Function], rules: Rules, tail: str) -> str:
        return rules.add(f"{self.rule(_ANY_OBJECT, functions, rules)} {literal(tail)}")

    def _strict_arguments(self, function: Function, rules: Rules, tail: str) -> str:
        schema = function.parameters | _ANY_OBJECT if function.parameters else _NO_PARAMETERS
        try:
            return rules.add(f"{self.rule(schema, [function], rules)} {literal(tail)}")
        except RequestError as error:
            raise FieldError(f"The parameters of {function.name} are refused. {error}", "tools") from None

    def rule(self, schema: Json, functions: list[Function], rules: Rules) -> str:
        """Returns the rule for arguments that fit `schema`, which `functions` will share."""
        return SpacedJsonRules(schema, rules).whole()

    def read(self, scan: Scanner, function: Function) -> Wait[None]:
        """Emits what `rules` allows, as JSON."""
        return pass_json(scan)


JSON_ARGUMENTS = Arguments()
