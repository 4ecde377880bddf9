"""The grammar of a reply in gpt-oss's channels. `text.reply.channels` reads its calls back."""

from __future__ import annotations

from collections.abc import Sequence

from ..grammars.rules import Rules, literal
from ..messages import Function
from ..reply.channels import Marks
from .format import Arguments


def reply_rule(rules: Rules, marks: Marks, functions: Sequence[Function], otherwise: str | None) -> str:
    """Any thoughts, then one call or an answer. `otherwise` is as for `CallFormat.rule`."""
    start, channel, constrain, message, end = (f"<[{token}]>" for token in marks[:5])
    body, typed = f'{message} TEXT {end} {start} "assistant"', rules.add(f'" " {constrain}? "json"')
    endings = []
    if otherwise is not None:
        endings.append(f'{channel} "final" {typed}? {message} {rules.add(otherwise or "TEXT")}')
    for function in functions:
        recipient = literal(f" to=functions.{function.name}")
        header = f'({channel} "commentary" {recipient} | {recipient} {channel} "commentary")'
        endings.append(f"{header} {typed}? {message} {Arguments().rule(function, rules)}")
    # What it says before a call is part of the answer, so that has to be free text.
    preamble = f'({channel} "commentary" {body})?' if functions and otherwise == "" else ""
    return f'({channel} "analysis" {body})* {preamble} ({" | ".join(endings)})'
