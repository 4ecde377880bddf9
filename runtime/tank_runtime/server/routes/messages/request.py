"""Reads a request to /v1/messages."""

# msgspec gives each struct its own empty default.
# ruff: noqa: RUF012

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ....text.messages import (
    Effort,
    Json,
    Message,
    Part,
    PicturePart,
    TextPart,
    ToolCall,
    checked,
    unreadable,
    unsupported,
)
from ...requests.bodies import ChatRequest, Count, Sampling, Stops, chat_fields
from ...requests.content import decode_thought
from ...requests.fields import Other, parse
from ...requests.planning import Planner
from ...requests.tools import Origin, Toolbox, call_with, hosted_choice, named_choice
from .tools import Tool, definition_of, is_deferred, name_of

#: This line differs from request to request, so in the prompt it would spoil the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class _PictureSource(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Picture(Struct, tag="image"):
    source: _PictureSource


class _Source(Struct):
    type: str
    data: str = ""
    content: str | list[TextPart | _Picture | Other] = ""


class _Document(Struct, tag="document"):
    source: _Source
    title: str = ""
    context: str = ""


class _SearchResult(Struct, tag="search_result"):
    source: str
    title: str
    content: list[TextPart]


class _ToolReference(Struct, tag="tool_reference"):
    tool_name: str


class _ToolChanged(Struct):
    type: str
    name: str = ""
    definition: Tool | None = None


class _ToolAddition(Struct, tag="tool_addition"):
    tool: _ToolChanged


class _ToolRemoval(Struct, tag="tool_removal"):
    tool: _ToolChanged


_Content = (
    TextPart | _Picture | _Document | _SearchResult | _ToolReference | _ToolAddition | _ToolRemoval | Other
)


class _Thinking(Struct, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Content] = ""
    is_error: bool = False


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _Output(Struct):
    effort: Effort | None = None
    format: _Format | None = None


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Content | _Thinking | _ToolUse | _ToolResult] = []
    #: A system message may be for one turn only, and may change the effort from there on.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _Output | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Count | None = None
    display: str = "summarized"


class MessagesBody(Sampling, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[TextPart] = ""
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    tools: list[Tool] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _ThinkingConfig = msgspec.field(default_factory=_ThinkingConfig)
    output_config: _Output = msgspec.field(default_factory=_Output)
    #: The earlier name of `output_config.format`.
    output_format: _Format | None = None
    chat_template_kwargs: Json = {}
    #: These say where and how fast to run, and ask nothing of the reply.
    cache_control: Json | None = None
    inference_geo: str | None = None
    speed: str | None = None


class MessagesRequest(ChatRequest, kw_only=True):
    omits_thoughts: bool = False


def read(raw: bytes) -> MessagesRequest:
    body = parse(raw, MessagesBody)
    conversation, thinks = _Conversation(body), body.thinking.type != "disabled"
    last, wanted = conversation.messages[-1], body.output_config.format or body.output_format
    efforts = [each.output_config.effort for each in body.messages if each.output_config]
    fields = chat_fields(
        body,
        conversation.toolbox,
        messages=conversation.messages,
        tool_choice=_tool_choice(body),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        reasoning_effort=next(filter(None, reversed(efforts)), body.output_config.effort),
        thinking_budget=body.thinking.budget_tokens if thinks else None,
        chat_template_kwargs={"enable_thinking": thinks, "thinking": thinks} | body.chat_template_kwargs,
        continue_final_message=last.role == "assistant" and not last.tool_calls,
    )
    fields |= {
        "max_tokens": body.max_tokens,
        "stop": [*body.stop_sequences, *body.stops],
        "response_format": wanted and {"type": "json_schema", "json_schema": {"schema": wanted.schema}},
        "omits_thoughts": body.thinking.display == "omitted",
    }
    return checked(fields, MessagesRequest)


def count(planner: Planner, body: ChatRequest) -> bytes:
    planner.model_name(body.model)
    return msgspec.json.encode({"input_tokens": len(planner.chat_tokens(body.chat))})


def _tool_choice(body: MessagesBody) -> str | Json:
    choice = body.tool_choice
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if any(name_of(tool) == choice.name and definition_of(tool) is None for tool in body.tools):
        raise hosted_choice(choice.name)
    return named_choice(choice.name)


class _Conversation:
    """Turns a body's system prompt, messages and tools into those of a `Chat`."""

    def __init__(self, body: MessagesBody) -> None:
        self.toolbox, self._declared = Toolbox(), {name_of(tool): tool for tool in body.tools}
        self._loaded: set[str] = set()
        self._removed: set[str] = set()
        system = _BILLING_HEADER.sub("", _text(body.system))
        self.messages = [Message("system", system)] if system else []
        last_user = max((at for at, each in enumerate(body.messages) if each.role == "user"), default=0)
        for at, message in enumerate(body.messages):
            if message.clear_at == "never" or at > last_user:
                self._add_message(message)
        if not self.messages:
            raise unsupported("messages", "A conversation with no content")
        for tool in body.tools:
            # A deferred tool that nothing has loaded is listed, as the search for it may be a hosted one.
            if not (is_deferred(tool) and name_of(tool) in self._loaded):
                self._add_tool(tool, listed=True)
        for name in self._removed:
            self.toolbox.remove(name)

    def _add_message(self, given: _Message) -> None:
        """Each result of a tool becomes a message of its own, before the rest."""
        blocks = [TextPart(given.content)] if isinstance(given.content, str) else given.content
        texts, thoughts, calls, has_results = [], "", [], False
        for block in blocks:
            if isinstance(block, _ToolResult):
                result = [TextPart("Error: ")] if block.is_error else []
                content = [*result, *self._parts(block.content, "tool")]
                self.messages.append(Message("tool", content, tool_call_id=block.tool_use_id))
                has_results = True
            elif isinstance(block, _ToolUse):
                calls.append(ToolCall(block.id, call_with(block.name, block.input)))
            elif isinstance(block, _Thinking):
                thoughts += block.thinking or decode_thought(block.signature)
            elif not (isinstance(block, Other) and _is_foreign(block.type)):
                texts.append(block)
        if texts or calls or not (has_results or given.role == "system"):
            content = self._parts(texts, given.role)
            self.messages.append(Message(given.role, content, tool_calls=calls, reasoning_content=thoughts))

    def _parts(self, given: str | Sequence[_Content], role: str) -> list[Part]:
        """Blocks of text that follow each other get a line each."""
        parts: list[Part] = []
        for block in [TextPart(given)] if isinstance(given, str) else given:
            new = self._block_parts(block, role)
            if parts and new and isinstance(parts[-1], TextPart) and isinstance(new[0], TextPart):
                parts.append(TextPart("\n"))
            parts += new
        return parts

    def _block_parts(self, block: _Content, role: str) -> list[Part]:
        match block:
            case _Picture(source=_PictureSource(type="base64", data=data)):
                return [PicturePart(f"data:;base64,{data}")]
            case _Picture(source=_PictureSource(type="url", url=url)):
                return [PicturePart(url)]
            case _Document(source=_Source(type="text" | "content") as source):
                inner = source.content if isinstance(source.content, list) and not source.data else []
                texts = [block.title, block.context, source.data or source.content]
                return self._parts([*(TextPart(t) for t in texts if t and isinstance(t, str)), *inner], role)
        return [TextPart(self._block_text(block, role))]

    def _block_text(self, block: _Content, role: str) -> str:
        match block:
            case TextPart():
                return block.text
            case _Picture():
                return unreadable("image with no data or url", role, "messages")
            case _Document():
                return unreadable("document", role, "messages")
            case _SearchResult():
                return "\n".join([block.title, block.source, _text(block.content)])
            case _ToolReference():
                return self._load(block.tool_name)
            case _ToolAddition(tool=changed):
                if changed.definition is not None:
                    self._declared[name_of(changed.definition)] = changed.definition
                return self._load(name_of(changed.definition) if changed.definition else changed.name)
            case _ToolRemoval(tool=changed):
                self._removed.add(changed.name)
                return f"The tool {changed.name} can no longer be called."
        assert isinstance(block, Other)
        if block.type == "compaction":
            return str(block.fields.get("content") or "")
        return unreadable(block.type, role, "messages")

    def _load(self, name: str) -> str:
        """Returns what tells the model of a tool that was found or added. A schema is written only once."""
        self._removed.discard(name)
        if name not in self._declared:
            return f"The tool {name} is not available."
        if name in self._loaded:
            return f"The tool {name} can be called."
        self._loaded.add(name)
        function = self._add_tool(self._declared[name], listed=False)
        return (
            f"This tool can now be called: {function}" if function else f"The tool {name} is not available."
        )

    def _add_tool(self, tool: Tool, listed: bool) -> str:
        if (definition := definition_of(tool)) is None:
            self.toolbox.leave_out(name_of(tool))
            return ""
        return self.toolbox.add(Origin("function", name_of(tool)), definition, listed)


def _text(given: str | list[TextPart]) -> str:
    return given if isinstance(given, str) else "\n".join(each.text for each in given)


def _is_foreign(block_type: str) -> bool:
    """Says whether a block is a hosted tool's call or result, or a thought that only Anthropic can read."""
    return block_type.endswith(
        ("_tool_use", "_tool_result", "_tool_listing", "redacted_thinking", "fallback")
    )
