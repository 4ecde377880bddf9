"""Any conversation that OpenAI's API allows, as a prompt from a template that may accept only some.

The template first gets the messages as they are. If it raises, or leaves out a system message, a call or a
result, it gets them in plainer and plainer shapes.
"""

from __future__ import annotations

import functools
import itertools
import re
import secrets
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from ...errors import RequestError
from ..calls.format import CallFormat
from ..calls.hermes import HERMES
from ..messages import FieldError, FunctionCall, Json, Message, ToolCall
from ..tokenization.template import ChatTemplate
from . import reshaping
from .dialect import Dialect
from .pictures import PicturePrompts
from .reshaping import Edit, Messages

_ROLES = {"developer": "system", "function": "tool"}
#: Digits survive a template's `lower`, `upper`, `trim` and `tojson`.
_MARK = "70719{}91707"
#: While a template renders, this unguessable text marks the end of a message that is to be continued.
_CUT = f"{secrets.randbits(96):029d}"


class _Shape(NamedTuple):
    edits: list[Edit]
    #: The template gets these.
    tools: list[Json]
    #: How the prompt then tells the model to write a call.
    form: CallFormat


class Conversations:
    def __init__(self, template: ChatTemplate, dialect: Dialect) -> None:
        self._template, self._dialect = template, dialect
        # An agent sends the same tools with each turn.
        self._accepted_tools = functools.lru_cache(maxsize=4)(self._find_accepted_tools)

    def render(
        self,
        messages: Messages,
        tools: list[Json],
        variables: Json,
        continues: bool = False,
        pictures: PicturePrompts | None = None,
    ) -> tuple[str, CallFormat]:
        """Returns the text that `template.tokenize` takes, and the format of the model's calls.

        If the reply `continues` the last message, the text ends where that does. Messages that have the
        marks of pictures need `pictures`.
        """

        if continues:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _CUT}]
        text, form = self._render_best_shape(messages, tools, variables, pictures)
        if continues and _CUT not in text:
            raise FieldError("The chat template leaves out the final message.", "continue_final_message")
        if messages[-1]["role"] == "tool":
            text += self._missing_opening(text, variables)
        text = text.partition(_CUT)[0]
        return text.replace(reshaping.TRIGGER, form.trigger).replace(reshaping.CLOSING, form.closing), form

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

    def _render_best_shape(
        self, messages: Messages, tools: list[Json], variables: Json, pictures: PicturePrompts | None
    ) -> tuple[str, CallFormat]:
        """Takes the first shape that loses nothing, or else the one that loses least."""
        refusals: list[str] = []

        def attempt(given: Messages, shape: _Shape, listed: list[Json]) -> str | None:
            for edit in shape.edits:
                given = edit(given)

            def render(shaped: Messages) -> str:
                return self._template.render(shaped, tools=listed or None, **variables)

            try:
                return pictures.render(render, given) if pictures else render(given)
            except RequestError as error:
                refusals.append(str(error))
                return None

        def by_loss() -> Iterator[_Shape]:
            (marked, marks), lossy = _marked(messages), []
            for shape in self._shapes(messages, tools):
                for role_edit in reshaping.ROLE_EDITS:
                    candidate = shape._replace(edits=[*shape.edits, role_edit])
                    # One tool is enough to show what becomes of the messages, and is quicker than all.
                    text = attempt(marked, candidate, shape.tools[:1]) if marks else ""
                    if text is None:
                        continue
                    if lost := marks - len(set(re.findall(_MARK.format(r"\d{9}"), text))):
                        lossy.append((lost, candidate))
                    else:
                        yield candidate
            yield from (shape for _, shape in sorted(lossy, key=itemgetter(0)))

        for shape in by_loss():
            if (text := attempt(messages, shape, shape.tools)) is not None:
                return text, shape.form
        raise RequestError(refusals[0])

    def _shapes(self, messages: Messages, tools: list[Json]) -> Iterator[_Shape]:
        form = self._dialect.form or HERMES
        if not (tools or has_calls(messages)):
            yield _Shape([], tools, form)
            return

        numbered: list[Edit] = [reshaping.with_numbered_ids] if form.numbered else []
        calls, results = functools.partial(reshaping.calls_as_text, form=form), reshaping.results_as_text
        guide = functools.partial(reshaping.with_guide, tools=tools, form=form)
        as_text: list[list[Edit]] = [[calls], [calls, results]]
        if self._dialect.gets_tools:
            # The tools head the prompt, so their shape must not depend on which calls the history holds.
            listed = self._accepted_tools(msgspec.json.encode(tools))
            as_calls: list[list[Edit]] = [numbered, [reshaping.with_short_ids], [reshaping.one_call_a_turn]]
            yield from (_Shape(edits, listed, form) for edits in as_calls + as_text)
        elif self._dialect.form:
            as_calls = [numbered, [*numbered, reshaping.arguments_as_text]]
            yield from (_Shape([guide, *edits], [], form) for edits in as_calls + as_text)
        yield _Shape(
            [functools.partial(guide, form=HERMES), functools.partial(calls, form=HERMES), results],
            [],
            HERMES,
        )

    def _find_accepted_tools(self, encoded: bytes) -> list[Json]:
        """Returns each tool in the first shape that the template takes."""
        tools: list[Json] = msgspec.json.decode(encoded)
        if not tools or self._takes(tools):
            return tools
        accepted = []
        for tool in tools:
            shapes = (tool, reshaping.with_all_fields(tool), reshaping.with_schema_as_text(tool))
            accepted.append(next((shape for shape in shapes if self._takes([shape])), tool))
        return accepted

    def _takes(self, tools: list[Json]) -> bool:
        try:
            self._template.render(
                [{"role": "user", "content": "Hi"}], tools=tools, add_generation_prompt=True
            )
        except RequestError:
            return False
        return True


def for_template(message: Message) -> Json:
    """Returns a message as chat templates expect it: with text for content, and objects for arguments."""
    if message.content is None and message.role not in ("assistant", "function"):
        raise FieldError(f"A {message.role} message needs content.", "messages")
    calls = [_call(call.id, _function(call)) for call in message.tool_calls or ()]
    calls += [_call("", message.function_call)] if message.function_call else []
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls,
        "reasoning_content": message.thoughts,
        # This is gpt-oss's name for it. Its template refuses a call that has both this and content.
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


def _marked(messages: Messages) -> tuple[Messages, int]:
    """Returns a short copy with a distinct mark in each part that must reach the prompt, and their count."""
    numbers = itertools.count()

    def mark(like: Any = "") -> Any:
        text = _MARK.format(f"{next(numbers):09d}")
        return {"key": text} if isinstance(like, dict) else text

    marked = []
    for message in messages:
        content = mark() if message["role"] in ("system", "tool") else message["content"] and "text"
        marked.append(message | {"content": content})
        if calls := message.get("tool_calls"):
            marked[-1]["tool_calls"] = [
                reshaping.with_arguments(c, mark(c["function"]["arguments"])) for c in calls
            ]
    return marked, next(numbers)
