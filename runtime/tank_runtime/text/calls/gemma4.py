"""Gemma 4: like JSON, but with bare keys, and a token for the quotes of a string."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..grammars.branches import Branch
from ..grammars.json_rules import JsonRules
from ..grammars.rules import literal
from ..grammars.schemas import to_json
from ..messages import Function
from ..reply.scanning import Scanner, Wait
from .arguments import pass_json
from .format import CallFormat
from .pairs import PairRules, Pairs
from .raw_strings import pass_raw_string, raw_string_terminal

_QUOTE = '<|"|>'


class _GemmaRules(PairRules):
    def branch(self, branch: Branch) -> str | None:
        if branch.type != "string":
            return JsonRules.branch(self, branch)  # Nested values have the same notation as the outermost.
        text = raw_string_terminal(branch, _QUOTE)
        return text and f"{literal(_QUOTE)} {self.rules.lazy(f'{text} {literal(_QUOTE)}')}"

    def punctuation(self, character: str) -> str:
        return literal(character)


@dataclass(frozen=True)
class _GemmaPairs(Pairs):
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

    def rules_class(self) -> type[PairRules]:
        return _GemmaRules

    def read_value(self, scan: Scanner, key: str, function: Function, odd_keys: list[str]) -> Wait[None]:
        # The open brackets are on a stack, as a model may nest deeper than Python can recurse.
        brackets: list[str] = []
        while True:
            opened = yield from scan.sees_any("{[")
            if opened:
                brackets.append(opened)
                scan.emit("arguments", scan.take(1))
            elif (yield from scan.takes(_QUOTE)):
                yield from pass_raw_string(scan, _QUOTE)
            else:
                yield from pass_json(scan)
            first = bool(opened)
            while brackets and not (yield from self._enter_member(scan, brackets[-1], odd_keys, first)):
                scan.emit("arguments", scan.take(1))
                brackets.pop()
                first = False
            if not brackets:
                return

    def _enter_member(self, scan: Scanner, bracket: str, odd_keys: list[str], first: bool) -> Wait[bool]:
        """Moves up to the next value in an array or an object. Returns False before the closing bracket."""
        comma = "" if first else ", "
        if bracket == "{":
            if (key := (yield from self.read_key(scan, odd_keys, first))) is None:
                return False
            scan.emit("arguments", f"{comma}{to_json(key)}: ")
        else:
            if (yield from scan.sees("]")):
                return False
            yield from scan.takes(comma.strip())
            scan.emit("arguments", comma)
        return True


_PAIRS = _GemmaPairs("", ":", "", separator=",", end="}")
GEMMA_4 = CallFormat("<|tool_call>", "<|tool_call>call:", "{", "}<tool_call|>", arguments=_PAIRS)
