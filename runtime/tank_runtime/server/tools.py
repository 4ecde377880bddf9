"""Tool calls: how a model writes them, the grammar that holds it to that, and reading them back."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import TankError
from ..text.grammars import json_rule
from ..text.tokenizer import Tokenizer
from .protocol import Function

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class CallFormat:
    """A call is `opening`, the name, `middle`, the arguments as a JSON object, and `closing`."""

    opening: str
    middle: str
    closing: str
    #: The start of `opening`. Once a model has written it, it is making a call.
    trigger: str
    #: Whether calls may follow text and each other. If not, a reply is either text or one call.
    tagged: bool
    #: A special token that may come before the call.
    lead: str = ""

    def spell(self, name: str, arguments: Any) -> str:
        return self.opening + name + self.middle + json.dumps(arguments, ensure_ascii=False) + self.closing

    def markup(self, names: Iterable[str]) -> list[str]:
        """What no reply without calls may hold. Untagged, a call is told from other JSON by its name."""
        if self.tagged:
            return [self.trigger, self.closing.split()[-1]]
        heads = [self.opening + name + self.middle for name in dict.fromkeys(names) if len(name) <= 128]
        return [self.lead, *heads[:256]] if heads else []


HERMES = CallFormat('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "<tool_call>", True)
LLAMA_3 = CallFormat('{"name": "', '", "parameters": ', "}", '{"name": "', False, "<|python_tag|>")
_FORMATS = (HERMES, LLAMA_3)


def native_format(tokenizer: Tokenizer) -> CallFormat | None:
    """The format in which the chat template writes calls, if it is one of ours and it lists tools."""
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "Any."}}}
    function = {"name": "probe", "description": "Probes the template.", "parameters": parameters}
    call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    messages: list[Any] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "name": "probe", "content": "Done"},
    ]
    text = ""
    for count in (2, 3):  # A template may refuse a call without its result, or refuse the result.
        with contextlib.suppress(TankError):
            ids = tokenizer.encode_chat(
                messages[:count], False, tools=[{"type": "function", "function": function}]
            )
            text += tokenizer.decode(ids, skip_special_tokens=True)
    if "Probes the template." not in text:
        return None
    return next((form for form in _FORMATS if form.spell("probe", {"x": 1}) in text), None)


def in_plain_messages(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], form: CallFormat = HERMES
) -> list[dict[str, Any]]:
    """For a template that cannot write them: tools, calls and results as text."""
    plain: list[dict[str, Any]] = []
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = form.spell("FUNCTION", {"PARAMETER": "VALUE"})
        guide = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"
        if messages[0]["role"] == "system":
            guide, messages = f"{messages[0]['content']}\n\n{guide}", messages[1:]
        plain.append({"role": "system", "content": guide})
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            earlier = plain.pop()["content"] + "\n" if after_result else ""
            content = f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"
            plain.append({"role": "user", "content": content})
        elif "tool_calls" in message:
            calls = [form.spell(**call["function"]) for call in message["tool_calls"]]
            plain.append(message | {"content": "\n".join([message["content"], *calls]).lstrip()})
            del plain[-1]["tool_calls"]
        else:
            plain.append(message)
        after_result = message["role"] == "tool"
    return plain


def call_grammar(
    form: CallFormat, functions: Sequence[Function], otherwise: str | None, several: bool, lead: int | None
) -> str:
    """Calls of `functions`. `otherwise` is the rule of another answer, "" for any text, or None for none."""
    trigger, rest = json.dumps(form.trigger), form.opening.removeprefix(form.trigger)
    calls = [
        f"{json.dumps(rest + function.name + form.middle)} arguments_{i} {json.dumps(form.closing)}"
        for i, function in enumerate(functions)
    ]
    first, answer = trigger if lead is None else f"<[{lead}]>? {trigger}", ""
    rules = [f"call: {' | '.join(calls)}", *arguments_rules(functions)]
    if otherwise:
        answer = " | answer"
        rules.append(f"answer: {otherwise}")
    elif otherwise is not None and form.tagged:
        first, answer = "preamble", " | TEXT"
        rules += [f"TEXT: {ANY_TEXT}", f"preamble[lazy]: TEXT {trigger}"]
    elif otherwise is not None:
        answer = " | TEXT"
        rules.append(f"TEXT: {ANY_TEXT} & ~({trigger} {ANY_TEXT})")
    more = f' ("\\n" {trigger} call)*' if several and form.tagged else ""
    return "\n".join([f"start: {first} call{more}{answer}", *rules])


def arguments_rules(functions: Sequence[Function]) -> list[str]:
    """`arguments_N` for each."""
    schemas = ((function.parameters or _NO_PARAMETERS) | {"type": "object"} for function in functions)
    return [f"arguments_{i}: {json_rule(s, bool(functions[i].strict))}" for i, s in enumerate(schemas)]


def new_call(index: int, name: str, arguments: str) -> dict[str, Any]:
    """The first piece of a streamed call."""
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


class CallReader:
    """Splits a reply that follows `call_grammar` into content and calls, as its text arrives."""

    def __init__(
        self, form: CallFormat, after_text: bool, only_calls: bool = False, only_whole: bool = False
    ) -> None:
        """With `only_whole`, a call is kept in `unsent` until its arguments have ended."""
        self._form, self._after_text = form, after_text and form.tagged
        self._head = re.compile(f'.*?{re.escape(form.opening)}([^"]+){re.escape(form.middle)}', re.DOTALL)
        self._held = ""
        self.calling, self._only_whole = only_calls, only_whole
        self._only_content = self._in_arguments = self._in_string = self._escaped = False
        self._depth = 0
        self.calls = 0
        self.unsent: list[dict[str, Any]] = []

    @property
    def ends_in_call(self) -> bool:
        """Whether the text has calls, and none that was broken off."""
        return self.calls > 0 and not self._in_arguments and self._form.trigger not in self._held

    def read(self, text: str, final: bool) -> tuple[str, list[dict[str, Any]]]:
        """New content, and new pieces of calls in the shape of a streamed `delta.tool_calls`."""
        self._held += text
        content, pieces = "" if self.calling else self._content(final), self.unsent
        while self.calling and self._held:
            if self._in_arguments and pieces:
                pieces[-1]["function"]["arguments"] += self._arguments()
            elif self._in_arguments:
                pieces.append({"index": self.calls - 1, "function": {"arguments": self._arguments()}})
            elif head := self._head.match(self._held):
                self._held, self._in_arguments = self._held[head.end() :], True
                pieces.append(new_call(self.calls, head[1], self._arguments()))
                self.calls += 1
            else:
                break
        cut = self.calls - 1 if self._only_whole and self._in_arguments else None
        self.unsent = [piece for piece in pieces if piece["index"] == cut]
        return content, [piece for piece in pieces if piece["index"] != cut]

    def _content(self, final: bool) -> str:
        held, trigger = self._held, self._form.trigger
        end = len(held)
        if not self._only_content:
            for start in range(len(held)) if self._after_text else [0]:
                self.calling = held.startswith(trigger, start)
                if self.calling or (not final and trigger.startswith(held[start : start + len(trigger)])):
                    end = start
                    break
            self._only_content = end > 0 and not self._after_text
        self._held = held[end:]
        return held[:end]

    def _arguments(self) -> str:
        """Takes what is held, up to the brace that closes the arguments."""
        held, end = self._held, len(self._held)
        for at, character in enumerate(held):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    end, self._in_arguments = at + 1, False
                    break
        self._held = held[end:]
        return held[:end]
