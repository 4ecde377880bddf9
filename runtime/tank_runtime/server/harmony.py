"""Tools and formats for a model that replies in channels: the grammar of a reply, and its calls as chunks."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from ..text.channels import Aside, Marks
from .protocol import Function
from .tools import ANY_TEXT, arguments_rules, new_call


def reply_grammar(marks: Marks, functions: Sequence[Function], otherwise: str | None) -> str:
    """Any thoughts, then one call or an answer. `otherwise` is as for `tools.call_grammar`."""
    start, channel, constrain, message, end = (f"<[{token}]>" for token in marks[:5])
    body = f'{message} TEXT {end} {start} "assistant"'
    endings = (
        []
        if otherwise is None
        else [f'{channel} "final" typed? {message} {"answer" if otherwise else "TEXT"}']
    )
    for i, function in enumerate(functions):
        recipient = json.dumps(f" to=functions.{function.name}")
        header = f'({channel} "commentary" {recipient} | {recipient} {channel} "commentary")'
        endings.append(f"{header} typed? {message} arguments_{i}")
    # What it says before a call is part of the answer, so that has to be free text.
    preamble = f'({channel} "commentary" {body})?' if functions and otherwise == "" else ""
    rules = [
        f'start: ({channel} "analysis" {body})* {preamble} ({" | ".join(endings)})',
        f'typed: " " {constrain}? "json"',
        f"TEXT: {ANY_TEXT}",
    ]
    return "\n".join([*rules, *arguments_rules(functions), *[f"answer: {otherwise}"] * bool(otherwise)])


def as_delta(asides: Sequence[Aside], calls: int) -> dict[str, Any]:
    """The fields of a streamed delta, after `calls` earlier ones."""
    thoughts, pieces = "".join(text for kind, text in asides if kind == "thought"), list[dict[str, Any]]()
    for kind, text in asides:
        if kind == "call":
            pieces.append(new_call(calls, text, ""))
            calls += 1
        elif kind == "arguments":
            pieces += [] if pieces else [{"index": calls - 1, "function": {"arguments": ""}}]
            pieces[-1]["function"]["arguments"] += text
    return {key: value for key, value in (("reasoning_content", thoughts), ("tool_calls", pieces)) if value}
