"""LFM2: a list of calls as in Python. Its values may be written as in Python or as in JSON, at any depth."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from dataclasses import dataclass
from typing import Any

from ...errors import RequestError
from ..grammars.branches import Branch
from ..grammars.json_rules import NUMBERED, JsonRules
from ..grammars.rules import either, literal
from ..grammars.schemas import to_json
from ..messages import Function
from ..reply.scanning import Scanner, Wait
from .arguments import PYTHON_WORDS, SpacedJsonRules
from .format import CallFormat
from .pairs import PairRules, Pairs
from .raw_strings import escaped, raw_string_terminal

#: Templates do not escape a string's line breaks, and so models do not.
_STRING = either(rf"/{quote}([^{quote}\\]|\\[^u]|{NUMBERED})*{quote}/" for quote in "'\"")
_QUOTE, _PLAIN = literal("'"), r"/[^'\\]*/"
_ESCAPES = dict(zip("bfnrt\\/'\"", "\b\f\n\r\t\\/'\"", strict=True))
#: These escapes of Python give a character's number, in so many digits.
_HEX_DIGITS, _HEX = {"x": 2, "U": 8}, re.compile("[0-9a-fA-F]*")


def _spellings(constant: Any) -> list[str]:
    """Python has escapes that are not read here, so only plain text may be in single quotes."""
    return list(dict.fromkeys([to_json(constant), *[repr(constant)] * ("\\" not in repr(constant))]))


class _PythonValues(JsonRules):
    def branch(self, branch: Branch) -> str | None:
        """A string with constraints may be in single quotes if it needs no escapes."""
        rule = super().branch(branch)
        if rule and branch.type == "string" and not self.terminal(branch):
            with contextlib.suppress(RequestError):
                if text := raw_string_terminal(branch, "'"):
                    return either([rule, self.rules.terminal(f"{_QUOTE} ({text} & {_PLAIN}) {_QUOTE}")])
        return rule

    def terminal(self, branch: Branch) -> str | None:
        body = super().terminal(branch)
        return _STRING if body and branch.type == "string" and branch.constants is None else body

    def spellings(self, constant: Any) -> list[str]:
        return _spellings(constant)


class _NestedValues(_PythonValues, SpacedJsonRules):
    def key(self, name: str) -> str:
        return f"{either(map(literal, _spellings(name)))} {self.punctuation(':')}"

    def unlisted_key(self, listed: list[str], conditions: list[str]) -> str:
        in_json = super().unlisted_key(listed, conditions)
        if listed or conditions:
            return in_json
        return f"{self.rules.terminal(_STRING)} {self.punctuation(':')}"


class _PythonRules(_PythonValues, PairRules):
    nested = _NestedValues


@dataclass(frozen=True)
class _PythonPairs(Pairs):
    def rules_class(self) -> type[PairRules]:
        return _PythonRules

    def read_value(self, scan: Scanner, key: str, function: Function, odd_keys: list[str]) -> Wait[None]:
        depth = 0
        while True:
            if word := (yield from scan.span(r"\w.+-")):
                scan.emit("arguments", PYTHON_WORDS.get(word, word))
            elif (character := scan.take(1)) in "'\"":
                yield from _pass_string(scan, character)
            else:
                depth += (character in "{[") - (character in "}]")
                scan.emit("arguments", character)
            if depth <= 0:
                return


def _pass_string(scan: Scanner, quote: str) -> Wait[None]:
    """Emits the rest of a string as JSON. As in Python, an unknown escape keeps its backslash."""
    scan.emit("arguments", '"')
    while (yield from scan.pass_before([quote, "\\"], "arguments", escaped)) != quote:
        while len(scan.held) < 2:
            yield
        digits = _HEX_DIGITS.get(scan.held[1], 0)
        while len(scan.held) < 2 + digits and _HEX.fullmatch(scan.held, 2):
            yield
        if digits and _HEX.fullmatch(code := scan.held[2 : 2 + digits]) and int(code, 16) <= sys.maxunicode:
            scan.take(2 + digits)
            scan.emit("arguments", json.dumps(chr(int(code, 16)))[1:-1])
        else:
            escape = scan.take(2)
            scan.emit("arguments", escape if escape[1] == "u" else escaped(_ESCAPES.get(escape[1], escape)))
    scan.take(1)
    scan.emit("arguments", '"')


_OPEN, _PAIRS = "<|tool_call_start|>", _PythonPairs("", "=", "", separator=", ", end=")")
LFM2 = CallFormat(_OPEN, "", "(", ")", ", ", f"{_OPEN}[", "]<|tool_call_end|>", _PAIRS, cue="List of tools:")
