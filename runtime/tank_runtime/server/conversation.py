"""Any conversation that OpenAI's API allows, as a prompt from a template that may accept only some.

The template first gets the messages as they are. If it raises, or leaves out a system message, a call or a
result, it gets them in plainer and plainer shapes.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from ..errors import RequestError
from ..text.tokenizer import Tokenizer
from .errors import ApiError
from .protocol import FunctionCall, Message, ToolCall
from .tools import HERMES, CallFormat, in_plain_messages, native_format

Json = dict[str, Any]
Messages = list[Json]
_ROLES = {"developer": "system", "function": "tool"}
#: Survives a template's `lower`, `upper`, `trim` and `tojson`.
_MARK = "70719{}91707"


class _Shape(NamedTuple):
    messages: Callable[[Messages], Messages]
    tools: list[Json]
    #: How the prompt then tells the model to write a call.
    form: CallFormat


class Conversations:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template, self._native = tokenizer.template, native_format(tokenizer)
        self._gets_tools = bool(self._native or "tool_use" in tokenizer.templates or tokenizer.channels)

    def render(self, messages: Messages, tools: list[Json], variables: Json) -> tuple[str, CallFormat]:
        """What `template.tokenize` takes, and the format of the model's calls."""

        def text_of(given: Messages, shape: _Shape, reshape: Callable[[Messages], Messages]) -> str:
            shaped = reshape(shape.messages(given))
            return self.template.render(
                shaped, add_generation_prompt=True, tools=shape.tools or None, **variables
            )

        marked, marks = _marked(messages)
        best, fewest, refusals = None, marks + 1, []
        for shape, reshape in itertools.product(self._shapes(messages, tools), _ROLE_SHAPES):
            try:
                kept = re.findall(_MARK.format(r"\d{9}"), text_of(marked, shape, reshape)) if marks else ()
                if (lost := marks - len(set(kept))) < fewest:
                    best, fewest = (text_of(messages, shape, reshape), shape.form), lost
            except RequestError as error:
                refusals.append(str(error))
            if fewest <= 0:
                break
        if best is None:
            raise RequestError(refusals[0])
        return best

    def _shapes(self, messages: Messages, tools: list[Json]) -> Iterator[_Shape]:
        form = self._native or HERMES
        if not (tools or has_calls(messages)):
            yield _Shape(list, tools, form)
            return
        if self._gets_tools:
            blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
            full = [tool | {"function": _filled(tool["function"], blank)} for tool in tools]
            yield _Shape(list, tools, form)
            yield _Shape(_one_call_a_turn, full, form)
            yield _Shape(lambda given: in_plain_messages(given, [], form), full, form)
        yield _Shape(lambda given: in_plain_messages(given, tools), [], HERMES)


def for_template(message: Message) -> Json:
    """A message as chat templates expect it: with text for content, and objects for arguments."""
    if message.content is None and message.role not in ("assistant", "function"):
        raise ApiError(400, f"A {message.role} message needs content.", "messages")
    calls = [_call(call.id, _function(call)) for call in message.tool_calls or ()]
    calls += [_call("", message.function_call)] if message.function_call else []
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls,
        "reasoning_content": message.thoughts,
        # gpt-oss's name. Its template refuses a call that has both this and content.
        "thinking": "" if calls and message.text else message.thoughts,
    }
    fields = {key: value for key, value in optional.items() if value}
    return {"role": _ROLES.get(message.role, message.role), "content": message.text, **fields}


def has_calls(messages: Messages) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _function(call: ToolCall) -> FunctionCall:
    if call.function:
        return call.function
    if call.custom:
        return FunctionCall(call.custom.name, msgspec.json.encode({"input": call.custom.input}).decode())
    raise ApiError(400, f"The tool call {call.id!r} needs a function.", "messages")


def _call(id_: str, function: FunctionCall) -> Json:
    try:
        arguments = msgspec.json.decode(function.arguments or "{}")
    except (msgspec.DecodeError, RecursionError):  # A reply may have been cut short.
        arguments = function.arguments
    return {"id": id_, "function": {"name": function.name, "arguments": arguments}, "type": "function"}


def _filled(given: Json, defaults: Json) -> Json:
    return given | {
        key: _filled(given[key], value) if isinstance(value, dict) and key in given else given.get(key, value)
        for key, value in defaults.items()
    }


def _with_arguments(call: Json, arguments: Any) -> Json:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _marked(messages: Messages) -> tuple[Messages, int]:
    """A short likeness, with a distinct mark in each part that must reach the prompt, and their count."""
    numbers = itertools.count()

    def mark(like: Any = "") -> Any:
        text = _MARK.format(f"{next(numbers):09d}")
        return {"key": text} if isinstance(like, dict) else text

    marked = []
    for message in messages:
        content = mark() if message["role"] in ("system", "tool") else message["content"] and "text"
        marked.append(message | {"content": content})
        if calls := message.get("tool_calls"):
            marked[-1]["tool_calls"] = [_with_arguments(c, mark(c["function"]["arguments"])) for c in calls]
    return marked, next(numbers)


def _one_call_a_turn(messages: Messages) -> Messages:
    """The strictest templates' shape: a call with an id of nine digits and an object, then its result."""
    turns: list[Messages] = []
    unanswered: list[tuple[str, Messages]] = []
    for message in messages:
        if "tool_calls" in message:
            unanswered, fields = [], message
            for call in message["tool_calls"]:
                if not isinstance(arguments := call["function"]["arguments"], dict):
                    call = _with_arguments(call, {"arguments": arguments})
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


def _alternating(messages: Messages) -> Messages:
    """One system message at most, then the user first, and no role twice in a row."""
    opening = next((at for at, each in enumerate(messages) if each["role"] != "system"), len(messages))
    rest = _without_system(messages[opening:])
    if not rest or rest[0]["role"] != "user":
        rest.insert(0, {"role": "user", "content": ""})
    shaped: Messages = []
    for message in [*messages[:opening], *rest]:
        last = shaped[-1] if shaped else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            content = "\n\n".join(filter(None, [last["content"], message["content"]]))
            message = shaped.pop() | message | {"content": content}
        shaped.append(message)
    return shaped


def _without_system(messages: Messages) -> Messages:
    return [each | {"role": "user"} if each["role"] == "system" else each for each in messages]


_ROLE_SHAPES: list[Callable[[Messages], Messages]] = [
    list,
    _alternating,
    lambda messages: _alternating([*messages, {"role": "user", "content": ""}]),
    lambda messages: _alternating(_without_system(messages)),
    lambda messages: _alternating([*_without_system(messages), {"role": "user", "content": ""}]),
]
