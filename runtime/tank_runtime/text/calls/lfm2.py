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


def _quoted(escape: str, count: str) -> str:
    """Templates do not escape a string's line breaks, and so models do not."""
    return either(rf"/{quote}([^{quote}\\]|{escape}|{NUMBERED}){count}{quote}/" for quote in "'\"")


_STRING = _quoted(r"\\[^u]", "*")
#: Each of these escapes stands for one character.
_ESCAPE = r"""\\[bfnrt\\\/'"]|\\x[0-9a-fA-F]{2}|\\U00(0[1-9a-fA-F]|10)[0-9a-fA-F]{4}"""
#: A key has only one spelling with these characters, so none can slip past a list of keys.
_IN_KEY, _KEY_ESCAPES = r"[^'\\\t\n\r]", {"'": "\\'", "\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"}
_QUOTE, _PLAIN = literal("'"), r"/[^'\\]*/"
_ESCAPES = dict(zip("bfnrt\\/'\"", "\b\f\n\r\t\\/'\"", strict=True))
#: These escapes of Python give a character's number, in so many digits.
_HEX_DIGITS, _HEX = {"x": 2, "U": 8}, re.compile("[0-9a-fA-F]*")


def _spellings(constant: Any) -> list[str]:
    spellings = [to_json(constant), repr(constant)]
    if isinstance(constant, str) and not set(constant) & set("'\\"):
        spellings.append(f"'{constant}'")
    return list(dict.fromkeys(spellings))


class _PythonValues(JsonRules):
    def branch(self, branch: Branch) -> str | None:
        """A pattern cannot see through Python's escapes, so a string that has one may use only JSON's."""
        rule = super().branch(branch)
        if not rule or branch.type != "string" or self.terminal(branch) or branch.values("format", str):
            return rule
        if not branch.values("pattern", str):
            least, most = branch.sizes
            return self.rules.terminal(_quoted(_ESCAPE, f"{{{least},{'' if most is None else most}}}"))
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
        if not (listed or conditions):
            return f"{self.rules.terminal(_STRING)} {self.punctuation(':')}"
        text = f"/{_IN_KEY}*/" if conditions else rf"/({_IN_KEY}|\\['\\tnr])*/"
        spelled = (literal(each.translate(str.maketrans(_KEY_ESCAPES))) for each in listed)
        terms = " & ".join([text, *conditions, *([f"~{either(spelled)}"] if listed else [])])
        in_python = f"{self.rules.terminal(f'{_QUOTE} ({terms}) {_QUOTE}')} {self.punctuation(':')}"
        return either([super().unlisted_key(listed, conditions), in_python])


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
