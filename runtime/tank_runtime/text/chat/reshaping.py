"""Edits that make a conversation or its tools plainer, for a template that refuses them as they are.

A new message must not change what an edit makes of the earlier ones, or their cached pages would be lost.
"""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Callable
from typing import Any

from ..calls.format import CallFormat
from ..calls.kimi import call_id
from ..grammars.schemas import to_json
from ..messages import Json

Messages = list[Json]
Edit = Callable[[Messages], Messages]
#: While a template renders, these unguessable texts stand for the ends of calls, which may be special tokens.
TRIGGER, CLOSING = (f"{secrets.randbits(96):029d}" for _ in range(2))
_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


def with_all_fields(tool: Json) -> Json:
    return tool | {"function": _filled(tool["function"], _BLANK_FUNCTION)}


def with_schema_as_text(tool: Json) -> Json:
    """Some templates walk through a schema, and fail on the keywords that they do not expect."""
    function = with_all_fields(tool)["function"]
    description = (
        f"{function['description']}\nIts arguments fit this schema: {to_json(function['parameters'])}"
    )
    return tool | {"function": function | _BLANK_FUNCTION | {"description": description.lstrip()}}


def _filled(given: Any, default: Any) -> Any:
    if not (isinstance(given, dict) and isinstance(default, dict)):
        return default if given is None else given
    return given | {key: _filled(given.get(key), value) for key, value in default.items()}


def with_arguments(call: Json, arguments: Any) -> Json:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _spelled(form: CallFormat, *calls: tuple[str, Any]) -> str:
    return TRIGGER + form.spell(*calls).removeprefix(form.trigger).removesuffix(form.closing) + CLOSING


def with_guide(messages: Messages, tools: list[Json], form: CallFormat) -> Messages:
    """Lists the tools in the system message, for a template that does not list them."""
    if not tools:
        return messages
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    example = _spelled(form, ("FUNCTION", {"PARAMETER": "VALUE"}))
    guide = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"
    if messages[0]["role"] == "system":
        guide, messages = f"{messages[0]['content']}\n\n{guide}", messages[1:]
    return [{"role": "system", "content": guide}, *messages]


def arguments_as_text(messages: Messages) -> Messages:
    def edited(message: Json) -> Json:
        calls = [
            with_arguments(each, to_json(each["function"]["arguments"])) for each in message["tool_calls"]
        ]
        return message | {"tool_calls": calls}

    return [edited(each) if "tool_calls" in each else each for each in messages]


def calls_as_text(messages: Messages, form: CallFormat) -> Messages:
    plain = [dict(message) for message in messages]
    for message in plain:
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            calls = _spelled(form, *((each["name"], each["arguments"]) for each in functions))
            message["content"] = f"{message['content']}\n{calls}".lstrip()
    return plain


def results_as_text(messages: Messages) -> Messages:
    plain: Messages = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
        plain += [{"role": "user", "content": "\n".join(results)}] if are_results else run
    return plain


def with_short_ids(messages: Messages) -> Messages:
    """Mistral's templates take only ids of nine characters."""
    numbers: dict[str, int] = {}

    def short(id_: str) -> str:
        return f"{numbers.setdefault(id_, len(numbers)):09d}"

    def edited(message: Json) -> Json:
        if "tool_calls" in message:
            return message | {
                "tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]
            }
        return (
            message | {"tool_call_id": short(message["tool_call_id"])}
            if "tool_call_id" in message
            else message
        )

    return list(map(edited, messages))


def with_numbered_ids(messages: Messages) -> Messages:
    """Kimi's template writes a call's id in place of its name, so the id must be what the model wrote."""
    ids: dict[str, str] = {}
    numbers, edited = itertools.count(), []
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            ids[call["id"]] = call_id(call["function"]["name"], str(next(numbers)))
            calls.append(call | {"id": ids[call["id"]]})
        answered = message.get("tool_call_id", "")
        changes = {"tool_calls": calls, "tool_call_id": ids.get(answered)}
        edited.append(message | {key: value for key, value in changes.items() if value})
    return edited


def one_call_a_turn(messages: Messages) -> Messages:
    """Gives the strictest templates' shape: a call with a short id and an object, then its result."""
    turns: list[Messages] = []
    unanswered: list[tuple[str, Messages]] = []
    for message in messages:
        if "tool_calls" in message:
            unanswered, fields = [], message
            for call in message["tool_calls"]:
                if not isinstance(arguments := call["function"]["arguments"], dict):
                    call = with_arguments(call, {"arguments": arguments})
                turns.append([fields | {"tool_calls": [call | {"id": f"{len(turns):09d}"}]}])
                unanswered.append((call["id"], turns[-1]))
                fields = {"role": message["role"], "content": ""}
        elif message["role"] == "tool" and unanswered:
            wanted = message.get("tool_call_id")
            _, turn = unanswered.pop(next((i for i, (id_, _) in enumerate(unanswered) if id_ == wanted), 0))
            (call,) = turn[0]["tool_calls"]
            turn.append(message | {"tool_call_id": call["id"], "name": call["function"]["name"]})
        else:
            turns.append([message])
            unanswered = []
    return [message for turn in turns for message in turn]


def _system_first(messages: Messages) -> Messages:
    """Joins the system messages at the start into one. Later ones become the user's."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    return [*_joined(leading), *_without_system(messages[len(leading) :])]


def _alternating(messages: Messages) -> Messages:
    """Leaves one system message at most, then the user first, and no role twice in a row."""
    messages = _system_first(messages)
    first = 1 if messages[0]["role"] == "system" else 0
    if first == len(messages) or messages[first]["role"] != "user":
        messages.insert(first, {"role": "user", "content": ""})
    return _joined(messages)


def _joined(messages: Messages) -> Messages:
    shaped: Messages = []
    for message in messages:
        last = shaped[-1] if shaped else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            content = "\n\n".join(filter(None, [last["content"], message["content"]]))
            message = shaped.pop() | message | {"content": content}
        shaped.append(message)
    return shaped


def _without_system(messages: Messages) -> Messages:
    return [each | {"role": "user"} if each["role"] == "system" else each for each in messages]


ROLE_EDITS: list[Edit] = [
    list,
    _system_first,
    _alternating,
    lambda messages: _alternating([*messages, {"role": "user", "content": ""}]),
    lambda messages: _alternating(_without_system(messages)),
    lambda messages: _alternating([*_without_system(messages), {"role": "user", "content": ""}]),
]
