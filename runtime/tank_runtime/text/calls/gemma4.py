"""Gemma 4: like JSON, but with bare and sorted keys, and a token for the quotes of a string."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from ..grammars.rules import Rules, literal
from ..messages import Json
from ..reply.scanning import Scanner, Wait
from .format import CallFormat, pass_json, to_json
from .pairs import Pairs, pass_string, string_rule
from .schemas import Member, Parameters, keyword

_QUOTE = '<|"|>'


@dataclass(frozen=True)
class _Pairs(Pairs):
    def spell(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            arguments = {key: arguments[key] for key in sorted(arguments, key=str.lower)}
        return super().spell(arguments)

    def spell_value(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(self.spell_value, value))}]"
        if isinstance(value, dict):
            return f"{{{self.spell(value)}}}"
        return _QUOTE + value + _QUOTE if isinstance(value, str) else to_json(value)

    def members(self, parameters: Parameters, branch: Json) -> list[Member]:
        return sorted(
            parameters.members(branch), key=lambda each: (each.name is None, str(each.name).lower())
        )

    def value_rule(self, parameters: Parameters, branches: list[Json], rules: Rules) -> str:
        def body() -> str:
            strings = [each for each in branches if each["type"] == "string"]
            nested = [each for each in branches if each["type"] in ("object", "array")]
            values = [self._nested_rule(parameters, each, rules) for each in nested]
            if strings:
                values.append(f"{literal(_QUOTE)} {string_rule(parameters, strings, _QUOTE, rules)}")
            if others := [each for each in branches if each["type"] not in ("string", "object", "array")]:
                values.append(Pairs.value_rule(self, parameters, others, rules))
            return self.one_of(parameters, values, rules)

        return rules.shared((parameters.name, json.dumps(branches)), body)

    def _nested_rule(self, parameters: Parameters, branch: Json, rules: Rules) -> str:
        if "const" in branch:
            # In pieces, so that its bracket is the same lexeme as another branch's.
            return " ".join(map(literal, self.spell_value(branch["const"])))
        if branch["type"] == "object":
            return f'"{{" {self.object_rule(parameters, branch, rules)} "}}"'
        parameters.check(branch)
        least, most = keyword(branch, "minItems", int, 0), keyword(branch, "maxItems", int)
        if most == 0 or not (items := parameters.branches(branch.get("items"))):
            return '"[" "]"'
        item = self.value_rule(parameters, items, rules)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more}){"?" * (not least)} "]"'

    def read_value(self, scan: Scanner, types: frozenset[str]) -> Wait[None]:
        closers: list[str] = []  # A stack, as a model may nest deeper than Python can recurse.
        while True:
            comma = ", "
            if (yield from scan.takes(_QUOTE)):
                yield from pass_string(scan, _QUOTE)
            elif scan.held[0] in "{[":
                closers.append("}" if scan.held[0] == "{" else "]")
                scan.emit("arguments", scan.take(1))
                comma = ""
            else:
                yield from pass_json(scan)
            while closers and (yield from scan.takes(closers[-1])):
                scan.emit("arguments", closers.pop())
                comma = ", "
            if not closers:
                return
            yield from scan.takes(comma[:1])
            key = to_json((yield from scan.until(":"))) + ": " if closers[-1] == "}" else ""
            scan.emit("arguments", comma + key)


_PAIRS = _Pairs("", ":", "", separator=",", end="}")
GEMMA_4 = CallFormat("<|tool_call>", "<|tool_call>call:", "{", "}<tool_call|>", arguments=_PAIRS)
