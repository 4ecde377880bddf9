"""Reads a request to /v1/responses. The store has already put in the items that it refers to."""

# msgspec gives each struct its own empty default.
# ruff: noqa: RUF012

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ....text.messages import Effort, Json, Message, checked, unsupported
from ...requests.bodies import ChatRequest, Count, Sampling, chat_fields
from ...requests.fields import Other, log_ignored, parse_object, read_object
from ...requests.tools import Origin, Toolbox, hosted_choice, named_choice
from .items import Conversation, Item, MessageItem
from .tools import BUILT_IN, Tool, add_tool, built_in_name

MAX_ITEMS = 100_000
_LOGPROBS = "message.output_text.logprobs"
#: A response repeats these fields of its request.
_REPEATED = (
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id",
    "prompt_cache_key", "reasoning", "safety_identifier", "store", "text", "user",
)  # fmt: skip


class _Function(Struct, tag="function"):
    name: str
    namespace: str | None = None


class _Custom(_Function, tag="custom"):
    pass


class _Allowed(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[_Function | _Custom | Other]


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class _Text(Struct, omit_defaults=True):
    format: _Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class _Reasoning(Struct, omit_defaults=True):
    effort: Effort | None = None
    #: The thoughts come whole, in place of a summary.
    summary: str | None = None
    generate_summary: str | None = None
    #: The chat template decides which earlier thoughts the model sees.
    context: str | None = None
    mode: Literal["standard"] | None = None


class ResponsesBody(Sampling, kw_only=True):
    input: str | Annotated[list[Item], Meta(min_length=1, max_length=MAX_ITEMS)]
    previous_response_id: str | None = None
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Function | _Custom | _Allowed | Other = "auto"
    parallel_tool_calls: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    chat_template_kwargs: Json = {}
    include: list[str] = []
    top_logprobs: Count = 0
    background: bool = False
    #: An input that does not fit is refused either way.
    truncation: Literal["auto", "disabled"] = "disabled"
    #: This limits only hosted tools.
    max_tool_calls: int | None = None


class ResponsesRequest(ChatRequest, kw_only=True):
    #: The fields that the response repeats, each as JSON.
    repeated: dict[str, bytes] = {}
    encodes_thoughts: bool = False


def read(raw: bytes) -> ResponsesRequest:
    body = read_object(sent := parse_object(raw), ResponsesBody)
    _check_support(body)
    toolbox = Toolbox()
    offered = [
        each
        for each, tool in zip(sent.get("tools") or (), body.tools, strict=True)
        if add_tool(toolbox, tool)
    ]
    conversation = Conversation(toolbox)
    for item in [MessageItem("user", body.input)] if isinstance(body.input, str) else body.input:
        conversation.add(item)
    system = [Message("system", body.instructions)] if body.instructions else []
    repeated = {name: getattr(body, name) for name in _REPEATED}
    repeated |= {"tools": offered, "tool_choice": sent.get("tool_choice") or "auto"}
    fields = chat_fields(
        body,
        toolbox,
        messages=[*system, *conversation.messages],
        tool_choice=_tool_choice(body, toolbox),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    fields |= {
        "max_tokens": body.max_output_tokens,
        "response_format": _response_format(body.text.format),
        "repeated": {name: msgspec.json.encode(value) for name, value in repeated.items()},
        "encodes_thoughts": "reasoning.encrypted_content" in body.include,
    }
    return checked(fields, ResponsesRequest)


def _check_support(body: ResponsesBody) -> None:
    if body.background:
        raise unsupported("background")
    if body.top_logprobs:
        raise unsupported("top_logprobs")
    if _LOGPROBS in body.include:
        raise unsupported("include", _LOGPROBS)
    # Codex sets this by the model's name, and its user cannot leave it out.
    if body.text.verbosity not in (None, "medium"):
        log_ignored("the field 'text.verbosity'")


def _response_format(wanted: _Format | None) -> Json | None:
    if wanted is None:
        return None
    return {
        "type": wanted.type,
        "json_schema": {"schema": wanted.schema} if wanted.type == "json_schema" else None,
    }


def _tool_choice(body: ResponsesBody, toolbox: Toolbox) -> str | Json:
    def names(tool: _Function | Other) -> list[str]:
        """A namespace stands for all its functions, and a hosted tool for none."""
        if isinstance(tool, _Function):
            return [Origin("function", tool.name, tool.namespace).function_name]
        origins = toolbox.origins.items()
        if tool.type == "namespace":
            return [name for name, origin in origins if origin.namespace == tool.fields.get("name")]
        name = built_in_name(tool.type)
        return [name] if name in BUILT_IN and name in toolbox.origins else []

    choice = body.tool_choice
    if isinstance(choice, str):
        return choice
    if isinstance(choice, _Function):
        return named_choice(*names(choice))
    mode, tools = (choice.mode, choice.tools) if isinstance(choice, _Allowed) else ("required", [choice])
    allowed = [named_choice(name) for tool in tools for name in names(tool)]
    if mode == "required" and tools and isinstance(first := tools[0], Other) and not allowed:
        raise hosted_choice(first.type)
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
