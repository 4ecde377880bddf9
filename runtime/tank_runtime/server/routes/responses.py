"""OpenAI's /v1/responses. Nothing is stored, so each request holds its whole conversation."""

# msgspec gives each struct its own empty default.
# ruff: noqa: RUF012

from __future__ import annotations

import time
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ...text.messages import Closed, Effort, FunctionCall, Json, Message, ToolCall, checked, unsupported
from ..errors import ApiError
from ..replies.base import Job, event, new_id, thought_tokens
from ..replies.blocks import Block, BlockReply
from ..requests.bodies import ChatBody, Count, Sampling, fields_of, parse


class _Part(Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
    text: str = ""
    refusal: str = ""


class _Item(Struct):
    """Open to other fields, as clients send a reply's items back."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[_Part] | None = None


class _Tool(Struct, omit_defaults=True):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Name(Struct, tag="function"):
    name: str


class _Allowed(Closed, tag="allowed_tools"):
    mode: str
    tools: list[_Name]


class _Format(Closed, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class _Text(Closed):
    format: _Format | None = None
    verbosity: Literal["medium"] | None = None


class _Reasoning(Closed):
    effort: Effort | None = None
    #: The thoughts come whole, in place of a summary.
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class ResponsesBody(Sampling, kw_only=True):
    input: str | Annotated[list[_Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Name | _Allowed = "auto"
    parallel_tool_calls: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    chat_template_kwargs: Json = {}
    include: list[str] = []
    top_logprobs: Count = 0
    background: bool = False
    #: An input that does not fit is refused either way.
    truncation: Literal["auto", "disabled"] = "disabled"
    #: Of built-in tools, and there are none.
    max_tool_calls: int | None = None


_LOGPROBS = "message.output_text.logprobs"
_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}
_REPEATED = (
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature",
    "text", "tool_choice", "tools", "top_p",
)  # fmt: skip


class _Chat(ChatBody, kw_only=True):
    #: The fields that a response repeats, each as JSON.
    repeated: dict[str, bytes] = {}


def read(raw: bytes) -> ChatBody:
    body = parse(raw, ResponsesBody)
    if body.background:
        raise unsupported("background")
    if body.top_logprobs:
        raise unsupported("top_logprobs")
    if _LOGPROBS in body.include:
        raise unsupported("include", _LOGPROBS)
    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    system = [Message("system", body.instructions)] if body.instructions else []
    choice: Any = body.tool_choice
    if isinstance(choice, _Allowed):
        allowed = {"mode": choice.mode, "tools": list(map(_nested, choice.tools))}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
    wanted = body.text.format or _Format("text")
    fields = {
        "messages": [*system, *_messages(items)],
        "max_tokens": body.max_output_tokens,
        "tools": list(map(_nested, body.tools)),
        "tool_choice": _nested(choice) if isinstance(choice, _Name) else choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "response_format": _nested(wanted) if wanted.type == "json_schema" else {"type": wanted.type},
        "reasoning_effort": body.reasoning.effort,
        "chat_template_kwargs": body.chat_template_kwargs,
        "repeated": {name: msgspec.json.encode(getattr(body, name)) for name in _REPEATED},
    }
    return checked(fields_of(body, Sampling) | fields, _Chat)


def _nested(flat: Struct) -> Json:
    """As chat completions write it: under the name of its type."""
    fields = msgspec.to_builtins(flat)
    return {"type": (kind := fields.pop("type")), kind: fields}


def _messages(items: list[_Item]) -> list[Message]:
    """The thoughts, text and calls of one reply become one message."""
    messages: list[Message] = []
    for item in items:
        for name in _NEEDED.get(item.type, ()):
            if getattr(item, name) is None:
                raise ApiError(400, f"An input item of type {item.type} needs {name}.", "input")
        given = item.content or item.summary or item.output or ""
        text = given if isinstance(given, str) else "".join(part.text + part.refusal for part in given)
        if item.type == "function_call_output":
            messages.append(Message("tool", text, tool_call_id=item.call_id))
            continue
        if item.type == "message" and item.role != "assistant":
            messages.append(Message(item.role or "user", text))
            continue
        last = messages[-1] if messages and messages[-1].role == "assistant" else None
        if last is None or (item.type != "function_call" and (last.content or last.tool_calls)):
            messages.append(last := Message("assistant"))
        if item.type == "function_call":
            call = ToolCall(str(item.call_id), FunctionCall(str(item.name), str(item.arguments)))
            last.tool_calls = last.tool_calls or []
            last.tool_calls.append(call)
        elif item.type == "reasoning":
            last.reasoning_content = last.thoughts + text
        else:
            last.content = text
    return messages


def error_event(error: ApiError, number: int) -> bytes:
    """The official client raises only if it finds `error`."""
    body = error.body()
    return event(body["error"] | body | {"type": "error", "sequence_number": number})


_PREFIXES = {"thought": "rs_", "text": "msg_", "call": "fc_"}
_EVENTS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Reply(BlockReply):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert isinstance(job.plan.body, _Chat)
        self._head = {name: msgspec.Raw(value) for name, value in job.plan.body.repeated.items()} | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": job.plan.model,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def numbered(self, value: Json, number: int) -> Json:
        return value | {"type": f"response.{value['type']}", "sequence_number": number}

    def begin(self) -> list[Json]:
        response: Json = self._head | {"status": "in_progress", "output": [], "usage": None}
        return [{"type": kind, "response": response} for kind in ("created", "in_progress")]

    def open(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        return [
            {"type": "output_item.added", "output_index": block.index, "item": item},
            *_part(block, "added"),
        ]

    def add(self, block: Block, text: str) -> list[Json]:
        return [_text_event(block, "delta") | {"delta": text}]

    def close(self, block: Block) -> list[Json]:
        whole = (
            {"arguments": block.text, "name": block.name} if block.kind == "call" else {"text": block.text}
        )
        done = {"type": "output_item.done", "output_index": block.index, "item": self._item(block)}
        return [_text_event(block, "done") | whole, *_part(block, "done"), done]

    def end(self) -> list[Json]:
        return [{"type": (response := self.whole())["status"], "response": response}]

    def whole(self) -> Json:
        generation, cut = self.generation, self.reason == "length"
        prompt, new = generation.prompt_length, len(generation.token_ids)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": thought_tokens(generation)},
            "total_tokens": prompt + new,
        }
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(map(self._item, self.blocks)),
            "usage": usage,
        }

    def _item(self, block: Block) -> Json:
        cut = self.reason == "length" and block is self.blocks[-1]
        item = {"id": _PREFIXES[block.kind] + block.id, "status": "incomplete" if cut else "completed"}
        if block.kind == "call":
            call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "thought":
            return {"type": "reasoning", **item, "summary": [], "content": [_content(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_content(block)]}


def _content(block: Block) -> Json:
    part = {"type": _EVENTS[block.kind], "text": block.text}
    return part | ({"annotations": [], "logprobs": []} if block.kind == "text" else {})


def _place(block: Block) -> Json:
    place = {"item_id": _PREFIXES[block.kind] + block.id, "output_index": block.index}
    return place | ({} if block.kind == "call" else {"content_index": 0})


def _part(block: Block, stage: str) -> list[Json]:
    if block.kind == "call":
        return []
    return [{"type": f"content_part.{stage}", **_place(block), "part": _content(block)}]


def _text_event(block: Block, stage: str) -> Json:
    scores: Json = {"logprobs": []} if block.kind == "text" else {}
    return {"type": f"{_EVENTS[block.kind]}.{stage}", **_place(block), **scores}
