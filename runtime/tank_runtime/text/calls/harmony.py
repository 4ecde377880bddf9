"""The grammar of a reply in gpt-oss's channels. `reply/channels.py` reads its calls back."""

from __future__ import annotations

from ..grammars.rules import Rules, either, literal
from ..reply.channels import Marks
from .arguments import JSON_ARGUMENTS
from .grammar import AllowedCalls


def reply_rule(rules: Rules, marks: Marks, allowed: AllowedCalls, answer: str, one_thought: bool) -> str:
    """Thoughts, then one call or an answer. `answer` is as for `CallRules`."""
    start, channel, constrain, message, end = (f"<[{token}]>" for token in marks[:5])
    body = f'{message} TEXT {end} {start} "assistant"'
    content_type = rules.add(f'" "? {constrain} "json" | " " ("json" | "code")')
    endings = []
    if not allowed.required:
        endings.append(f'{channel} "final" {content_type}? {message} {answer or "TEXT"}')
    # The model also makes calls in the channel of its thoughts.
    call_channel = rules.add(f'{channel} ("commentary" | "analysis")')
    for function, rule in zip(allowed.functions, JSON_ARGUMENTS.rules(allowed.functions, rules), strict=True):
        recipient = literal(f" to=functions.{function.name}")
        header = f"({call_channel} {recipient} | {recipient} {call_channel})"
        endings.append(f"{header} {content_type}? {message} {rule}")
    # What it says before a call is part of the answer, so that is allowed only if the answer is free text.
    free_text = allowed.functions and not (answer or allowed.required)
    preamble = f'({channel} "commentary" {body})?' if free_text else ""
    return f'({channel} "analysis" {body}){"?" if one_thought else "*"} {preamble} {either(endings)}'
