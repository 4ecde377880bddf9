"""The input items of /v1/responses, as the messages of a chat."""

# msgspec gives each struct its own empty default.

from __future__ import annotations

from typing import Any, Literal

import msgspec
from msgspec import Struct

from ....text.messages import (
    FieldError,
    FunctionCall,
    Message,
    Part,
    PicturePart,
    RefusalPart,
    TextPart,
    ToolCall,
    unreadable,
    unsupported,
)
from ...requests.content import decode_thought
from ...requests.fields import Other
from ...requests.tools import Origin, Toolbox, call_with
from .tools import BUILT_IN, Tool, add_tool


class _InputText(Struct, tag="input_text"):
    text: str


class _OutputText(_InputText, tag="output_text"):
    pass


class _PlainText(_InputText, tag="text"):
    pass


class _Picture(Struct, tag="input_image"):
    #: It has none if it names an uploaded file.
    image_url: str | None = None
    file_id: str | None = None
    detail: str | None = None


class _ReasoningText(Struct):
    type: str = ""
    text: str = ""


_Content = str | list[_InputText | _OutputText | _PlainText | RefusalPart | _Picture | Other]


class _Returned(Struct, kw_only=True):
    """A reply's items come back with these."""

    id: str | None = None
    status: str | None = None


class MessageItem(_Returned, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(_Returned, tag="reasoning"):
    content: list[_ReasoningText] = []
    summary: list[_ReasoningText] = []
    encrypted_content: str = ""


class _FunctionCall(_Returned, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(_Returned, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _Output(_Returned, tag="function_call_output"):
    output: _Content
    call_id: str | None = None


class _CustomOutput(_Output, tag="custom_tool_call_output"):
    pass


class _FoundTools(_Returned, tag="tool_search_output"):
    tools: list[Tool]
    call_id: str | None = None
    execution: str | None = None


class _AddedTools(_Returned, tag="additional_tools"):
    tools: list[Tool]


Item = (
    MessageItem
    | _Reasoning
    | _FunctionCall
    | _CustomCall
    | _Output
    | _CustomOutput
    | _FoundTools
    | _AddedTools
    | Other
)
#: The ends of the types of items that hosted tools leave in a conversation.
_HOSTED = ("_call", "_call_output", "mcp_list_tools", "_approval_request", "_approval_response", "_reminder")


class Conversation:
    def __init__(self, toolbox: Toolbox) -> None:
        self.messages: list[Message] = []
        self._toolbox = toolbox

    def add(self, item: Item) -> None:
        match item:
            case MessageItem(role="assistant"):
                reply = self._reply(starts_anew=True)
                earlier = reply.content if isinstance(reply.content, list) else []
                reply.content = [*earlier, *_parts(item.content, item.role)]
            case MessageItem():
                self.messages.append(Message(item.role, _parts(item.content, item.role)))
            case _Reasoning():
                whole, summary = (
                    "".join(each.text for each in parts) for parts in (item.content, item.summary)
                )
                reply = self._reply(starts_anew=True)
                thought = whole or decode_thought(item.encrypted_content) or summary
                reply.reasoning_content = reply.thoughts + thought
            case _FunctionCall():
                name = Origin("function", item.name, item.namespace).function_name
                self._add_call(item.call_id, FunctionCall(name, item.arguments))
            case _CustomCall():
                name = Origin("custom", item.name, item.namespace).function_name
                self._add_call(item.call_id, call_with(name, {"input": item.input}))
            case _Output():
                self.messages.append(Message("tool", _parts(item.output, "tool"), tool_call_id=item.call_id))
            case _FoundTools(call_id=str()) if item.execution != "server":
                self.messages.append(Message("tool", self._load(item.tools), tool_call_id=item.call_id))
            case _FoundTools() | _AddedTools():
                self.messages.append(Message("developer", self._load(item.tools)))
            case Other():
                self._add_other(item)

    def _add_other(self, item: Other) -> None:
        fields, (tool, _, ending) = item.fields, item.type.partition("_call")
        if tool not in BUILT_IN or ending not in ("", "_output") or fields.get("execution") == "server":
            if not item.type.endswith(_HOSTED):
                raise unsupported("input", f"An input item of type {item.type}")
            return
        if not isinstance(call_id := fields.get("call_id") or fields.get("id"), str):
            raise FieldError(f"An input item of type {item.type} needs call_id.", "input")
        if ending:
            self.messages.append(Message("tool", _output(tool, fields), tool_call_id=call_id))
            return
        built_in = BUILT_IN[tool]
        given = fields.get(built_in.field, {key: fields.get(key) for key in ("action", "actions")})
        if isinstance(given, dict):
            # The model is shown the arguments as it wrote them, without those that the item gained.
            given = {
                key: each for key, each in given.items() if each not in (None, built_in.arguments.get(key))
            }
        self._add_call(call_id, call_with(tool, given))

    def _load(self, tools: list[Tool]) -> str:
        functions = [each for tool in tools for each in add_tool(self._toolbox, tool, listed=False)]
        return "\n".join(["These tools can now be called:", *functions]) if functions else "No tools."

    def _add_call(self, call_id: str, function: FunctionCall) -> None:
        reply = self._reply(starts_anew=False)
        reply.tool_calls = reply.tool_calls or []
        reply.tool_calls.append(ToolCall(call_id, function))

    def _reply(self, starts_anew: bool) -> Message:
        """The thoughts, text and calls of one reply are separate items, and become one message."""
        last = self.messages[-1] if self.messages else None
        if not last or last.role != "assistant" or (starts_anew and last.text and not last.tool_calls):
            self.messages.append(last := Message("assistant"))
        return last


def _parts(content: _Content, role: str) -> list[Part]:
    parts: list[Part] = []
    for part in [_InputText(content)] if isinstance(content, str) else content:
        if isinstance(part, _Picture):
            url = part.image_url
            parts.append(
                PicturePart(url)
                if url
                else TextPart(unreadable("input_image with no image_url", role, "input"))
            )
        else:
            parts.append(
                TextPart(unreadable(part.type, role, "input") if isinstance(part, Other) else part.text)
            )
    return parts


def _output(tool: str, fields: dict[str, Any]) -> str | list[Part]:
    output = fields.get("output") or ""
    if tool == "computer":
        url = output.get("image_url") if isinstance(output, dict) else None
        return _parts([_Picture(url if isinstance(url, str) else None)], "tool")
    text = output if isinstance(output, str) else msgspec.json.encode(output).decode()
    return f"{fields.get('status', '')}\n{text}".strip() if tool == "apply_patch" else text
