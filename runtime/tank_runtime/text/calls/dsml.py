"""DeepSeek V3.2's DSML: elements whose opening tag says whether the value is a string or JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..grammars.branches import Branch
from ..grammars.rules import either, literal
from ..grammars.schemas import to_json
from ..messages import Function
from ..reply.scanning import Scanner, Wait
from .elements import NOT_JSON, ElementRules, Elements, as_json, decoded
from .format import CallFormat
from .pairs import PairRules

# Its bar is U+FF5C.
_MARK = "\uff5cDSML\uff5c"
_STRING, _JSON = 'true">', 'false">'


@dataclass(frozen=True)
class _Marked(Elements):
    def spell_value(self, value: Any) -> str:
        return (_STRING if isinstance(value, str) else _JSON) + super().spell_value(value)

    def rules_class(self) -> type[PairRules]:
        return _MarkedRules

    def after_key(self) -> str:
        return f"{literal(self.between)} {either([literal(_STRING), literal(_JSON)])}"

    def read_value(self, scan: Scanner, key: str, function: Function, odd_keys: list[str]) -> Wait[None]:
        if (yield from scan.takes(_STRING)):
            return (yield from self.pass_text(scan))
        yield from scan.takes(_JSON)
        text = yield from self.take_value(scan, lambda text: function.strict and decoded(text) is NOT_JSON)

        return scan.emit("arguments", to_json(text) if decoded(text) is NOT_JSON else as_json(text))


class _MarkedRules(ElementRules):
    def options(self, branches: list[Branch]) -> list[str]:
        strings = super().options([each for each in branches if each.type == "string"])
        others = super().options([each for each in branches if each.type != "string"])
        return [f"{literal(_STRING)} {each}" for each in strings] + [
            f"{literal(_JSON)} {each}" for each in others
        ]


_OPEN, _END = f"<{_MARK}function_calls>", f"</{_MARK}invoke>"
_PAIRS = _Marked(f'<{_MARK}parameter name="', '" string="', f"</{_MARK}parameter>\n", separator="", end=_END)
DSML = CallFormat(
    _OPEN,
    f'<{_MARK}invoke name="',
    '">\n',
    _END + "\n",
    "",
    _OPEN + "\n",
    f"</{_MARK}function_calls>",
    _PAIRS,
)
