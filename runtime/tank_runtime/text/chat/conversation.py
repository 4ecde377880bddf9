"""Any conversation that OpenAI's API allows, as a prompt from a template that may accept only some.

The template first gets the messages as they are. If it raises, or leaves out a system message, a call or a
result, it gets them in plainer and plainer shapes.
"""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec

from ...errors import RequestError
from ..calls.format import CallFormat
from ..calls.hermes import HERMES
from ..grammars.schemas import to_json
from ..messages import FieldError, FunctionCall, Json, Message, ToolCall
from ..tokenization.template import ChatTemplate
from .dialect import Dialect

Messages = list[Json]
Edit = Callable[[Messages], Messages]
_ROLES = {"developer": "system", "function": "tool"}
#: Survives a template's `lower`, `upper`, `trim` and `tojson`.
_MARK = "70719{}91707"
#: While a template renders, these stand for a call's trigger, which may be a special token, and for the end
#: of a message that is to be continued. Nobody can guess them.
_TRIGGER, _CUT = (f"{secrets.randbits(96):029d}" for _ in range(2))


class _Shape(NamedTuple):
    edits: list[Edit]
    #: For the template.
    tools: list[Json]
    #: How the prompt then tells the model to write a call.
    form: CallFormat


class Conversations:
    def __init__(self, template: ChatTemplate, dialect: Dialect) -> None:
        self._template, self._dialect = template, dialect

    def render(
        self, messages: Messages, tools: list[Json], variables: Json, continues: bool = False
    ) -> tuple[str, CallFormat]:
        """What `template.tokenize` takes, and the format of the model's calls.

        If the reply `continues` the last message, the text ends where that does.
        """

        def text_of(given: Messages, shape: _Shape, reshape: Edit) -> str:
            for edit in [*shape.edits, reshape]:
                given = edit(given)
            return self._template.render(given, tools=shape.tools or None, **variables)

        marked, marks = _marked(messages)
        if continues:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _CUT}]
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
        text, form = best
        if continues and _CUT not in text:
            raise FieldError("The chat template leaves out the final message.", "continue_final_message")
        if messages[-1]["role"] == "tool":
            text += self._missing_opening(text, variables)
        return text.partition(_CUT)[0].replace(_TRIGGER, form.trigger), form

    def _missing_opening(self, text: str, variables: Json) -> str:
        """After a call that came with text, Gemma 4's template ends the model's turn and opens no other."""
        asked = [{"role": "user", "content": _CUT}]
        try:
            closed, opened = (
                self._template.render(asked, **given).partition(_CUT)[2]
                for given in (variables | {"add_generation_prompt": False}, variables)
            )
        except RequestError:
            return ""
        ends_turn = closed.strip() and opened.startswith(closed) and text.endswith(closed)
        return opened[len(closed) :] if ends_turn else ""

    def _shapes(self, messages: Messages, tools: list[Json]) -> Iterator[_Shape]:
        form = self._dialect.form or HERMES
        if not (tools or has_calls(messages)):
            yield _Shape([], tools, form)
            return

        calls, guide = partial(_calls_as_text, form=form), partial(_with_guide, tools=tools, form=form)
        if self._dialect.gets_tools:
            blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
            full = [tool | {"function": _filled(tool["function"], blank)} for tool in tools]
            yield _Shape([], tools, form)
            yield _Shape([_one_call_a_turn], full, form)
            yield _Shape([calls], full, form)
            yield _Shape([calls, _results_as_text], full, form)
        elif self._dialect.form:
            yield _Shape([guide], [], form)
            yield _Shape([guide, _arguments_as_text], [], form)
            yield _Shape([guide, calls], [], form)
            yield _Shape([guide, calls, _results_as_text], [], form)
        yield _Shape([partial(guide, form=HERMES), partial(calls, form=HERMES), _results_as_text], [], HERMES)


def for_template(message: Message) -> Json:
    """A message as chat templates expect it: with text for content, and objects for arguments."""
    if message.content is None and message.role not in ("assistant", "function"):
        raise FieldError(f"A {message.role} message needs content.", "messages")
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
    raise FieldError(f"The tool call {call.id!r} needs a function.", "messages")


def _call(id_: str, function: FunctionCall) -> Json:
    try:
        arguments = msgspec.json.decode(function.arguments or "{}")
    except (msgspec.DecodeError, RecursionError):  # A reply may have been cut short.
        arguments = function.arguments
    return {"id": id_, "function": {"name": function.name, "arguments": arguments}, "type": "function"}


def _filled(given: Any, default: Any) -> Any:
    if not (isinstance(given, dict) and isinstance(default, dict)):
        return default if given is None else given
    return given | {key: _filled(given.get(key), value) for key, value in default.items()}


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


def _spelled(form: CallFormat, *calls: tuple[str, Any]) -> str:
    return _TRIGGER + form.spell(*calls).removeprefix(form.trigger)


def _with_guide(messages: Messages, tools: list[Json], form: CallFormat) -> Messages:
    """For a template that lists no tools."""
    if not tools:
        return messages
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    example = _spelled(form, ("FUNCTION", {"PARAMETER": "VALUE"}))
    guide = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"
    if messages[0]["role"] == "system":
        guide, messages = f"{messages[0]['content']}\n\n{guide}", messages[1:]
    return [{"role": "system", "content": guide}, *messages]


def _arguments_as_text(messages: Messages) -> Messages:
    def edited(message: Json) -> Json:
        calls = [
            _with_arguments(each, to_json(each["function"]["arguments"])) for each in message["tool_calls"]
        ]
        return message | {"tool_calls": calls}

    return [edited(each) if "tool_calls" in each else each for each in messages]


def _calls_as_text(messages: Messages, form: CallFormat) -> Messages:
    plain = [dict(message) for message in messages]
    for message in plain:
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            calls = _spelled(form, *((each["name"], each["arguments"]) for each in functions))
            message["content"] = f"{message['content']}\n{calls}".lstrip()
    return plain


def _results_as_text(messages: Messages) -> Messages:
    plain: Messages = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
        plain += [{"role": "user", "content": "\n".join(results)}] if are_results else run
    return plain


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


_ROLE_SHAPES: list[Edit] = [
    list,
    _alternating,
    lambda messages: _alternating([*messages, {"role": "user", "content": ""}]),
    lambda messages: _alternating(_without_system(messages)),
    lambda messages: _alternating([*_without_system(messages), {"role": "user", "content": ""}]),
]
