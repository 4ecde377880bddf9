"""Anthropic's /v1/messages, and its count of tokens."""

# msgspec gives each struct its own empty default.
# ruff: noqa: RUF012

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ...text.messages import Closed, Effort, FunctionCall, Json, Message, TextPart, ToolCall, checked
from ..errors import ApiError
from ..replies.base import Job, event, new_id
from ..replies.blocks import Block, BlockReply
from ..requests.bodies import ChatBody, Count, Sampling, Stops, fields_of, parse
from ..requests.planning import Plan, Planner

_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _Redacted(Struct, tag="redacted_thinking"):
    pass


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextPart] | None = None


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[TextPart | _Thinking | _Redacted | _ToolUse | _ToolResult]


class _Tool(Struct, kw_only=True):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _ToolChoice(Closed):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(Closed):
    type: Literal["json_schema"]
    schema: Json


class _Output(Closed):
    effort: Effort | None = None
    format: _Format | None = None


class _ThinkingWish(Closed):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    #: A target in Anthropic's API too. Only `max_tokens` ends a thought.
    budget_tokens: Count | None = None
    display: Literal["summarized"] | None = None


class MessagesBody(Sampling, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[TextPart] = ""
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _ThinkingWish = msgspec.field(default_factory=_ThinkingWish)
    output_config: _Output = msgspec.field(default_factory=_Output)
    chat_template_kwargs: Json = {}
    #: Wishes about where and how fast. They ask nothing of the reply.
    cache_control: Json | None = None
    inference_geo: str | None = None
    speed: str | None = None


def read(raw: bytes) -> ChatBody:
    body = parse(raw, MessagesBody)
    system = [Message("system", _text(body.system))] if body.system else []
    messages = [*system, *(each for given in body.messages for each in _messages(given))]
    functions = [
        {
            "name": each.name,
            "description": each.description,
            "parameters": each.input_schema,
            "strict": each.strict,
        }
        for each in body.tools
    ]
    choice, wanted, last = body.tool_choice, body.output_config.format, messages[-1]
    choices = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
    thinks = dict.fromkeys(("enable_thinking", "thinking"), body.thinking.type != "disabled")
    fields = {
        "messages": messages,
        "max_tokens": body.max_tokens,
        "stop": [*body.stop_sequences, *body.stops],
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": choices.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "response_format": wanted and {"type": "json_schema", "json_schema": {"schema": wanted.schema}},
        "reasoning_effort": body.output_config.effort,
        "chat_template_kwargs": thinks | body.chat_template_kwargs,
        "continue_final_message": last.role == "assistant" and not last.tool_calls,
    }
    return checked(fields_of(body, Sampling) | fields, ChatBody)


def _text(given: str | list[TextPart] | None) -> str:
    return "\n".join(part.text for part in given) if isinstance(given, list) else given or ""


def _messages(given: _Message) -> list[Message]:
    """Each result of a tool is a message of its own, before the rest."""
    blocks = [TextPart(given.content)] if isinstance(given.content, str) else given.content
    results, texts, thoughts, calls = [], [], "", []
    for block in blocks:
        if isinstance(block, _ToolResult):
            results.append(Message("tool", _text(block.content), tool_call_id=block.tool_use_id))
        elif isinstance(block, _ToolUse):
            calls.append(
                ToolCall(block.id, FunctionCall(block.name, msgspec.json.encode(block.input).decode()))
            )
        elif isinstance(block, _Thinking):
            thoughts += block.thinking
        elif isinstance(block, TextPart):
            texts.append(block)
    rest = Message(given.role, _text(texts), tool_calls=calls, reasoning_content=thoughts)
    return [*results, rest] if texts or calls or not results else results


def plan(planner: Planner, body: ChatBody) -> Plan:
    """Clients have to send `max_tokens`, and choose it for a larger model."""
    return planner.chat(body, cuts_reply=True)


def count(planner: Planner, body: ChatBody) -> bytes:
    planner.model_name(body.model)
    return msgspec.json.encode({"input_tokens": len(planner.chat_tokens(body.chat))})


def error_body(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.body()["error"]["message"]}}


def error_event(error: ApiError, _: int) -> bytes:
    return event(error_body(error))


_DELTAS = {
    "text": ("text_delta", "text"),
    "thought": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Reply(BlockReply):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": job.plan.model}

    def begin(self) -> list[Json]:
        return [{"type": "message_start", "message": self.whole()}]

    def open(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def add(self, block: Block, text: str) -> list[Json]:
        kind, name = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}]

    def close(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def end(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._ending(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def whole(self) -> Json:
        return self._head | {
            "content": list(map(_content, self.blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        detokenizer, reason = self.generation.detokenizer, self.reason
        if reason == "stop" and detokenizer and detokenizer.stop_string in self.plan.body.stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": detokenizer.stop_string}
        if reason == "length":
            full = len(self.generation.token_ids) != self.plan.max_tokens
            reason = "model_context_window_exceeded" if full else "max_tokens"
        names = {"stop": "end_turn", "tool_calls": "tool_use"}
        return {"stop_reason": reason and names.get(reason, reason), "stop_sequence": None}

    def _usage(self) -> Json:
        cached = self.generation.cached_tokens or 0
        return {
            "input_tokens": self.generation.prompt_length - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.generation.token_ids),
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        given = msgspec.json.decode(block.text, type=Json)
    except (msgspec.DecodeError, RecursionError):  # It has not begun, or `max_tokens` has cut it.
        given = {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": given}
