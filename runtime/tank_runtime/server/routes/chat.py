"""Reads a request to OpenAI's /v1/chat/completions. Its reply is written by completions.py."""

# msgspec gives each struct its own empty default.
# ruff: noqa: RUF012

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from ...text.messages import Chat, Effort, Function, Json, Message, Named, Part, TextPart, checked, unreadable
from ..errors import ApiError
from ..requests.bodies import Body, ChatRequest, Count, Length, Top, chat_fields, fields_of
from ..requests.fields import Other, parse
from ..requests.tools import Origin, Toolbox, custom_tool, hosted_choice, named_choice


class _Message(Message):
    unsupported: ClassVar[Json] = {"prefix": False, "images": None}

    content: str | list[Part | Other] | None = None  # type: ignore[assignment]


class _FunctionTool(Struct, tag="function"):
    function: Function


class _Custom(Struct):
    name: str
    description: str | None = None
    format: Json = {}


class _CustomTool(Struct, tag="custom"):
    custom: _Custom


_Tool = _FunctionTool | _CustomTool | Other


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedTools(Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Count | None = None


class _Reasoning(Struct):
    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: Count | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_budget: Count | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    #: How DeepSeek's, OpenRouter's, Qwen's and vLLM's clients ask for thoughts.
    thinking: _Thinking = msgspec.field(default_factory=_Thinking)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    enable_thinking: bool | None = None
    thinking_token_budget: Count | None = None
    #: What `tools` and `tool_choice` were once called.
    functions: list[Function] = []
    function_call: Literal["none", "auto"] | Named | None = None
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    #: It could only make the same reply quicker.
    prediction: Json | None = None


def read(raw: bytes) -> ChatRequest:
    body, toolbox = parse(raw, ChatBody), Toolbox()
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    chat = {name: getattr(body, name, None) for name in Chat.__struct_fields__} | _thinking(body)
    chat["messages"] = list(map(_readable, body.messages))
    chat |= _functions(body, toolbox) if body.functions else _tools(body, toolbox)
    fields = {
        "max_tokens": body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        "logprobs": body.top_logprobs if body.logprobs else None,
    }
    return checked(chat_fields(body, toolbox, **chat) | fields, ChatRequest)


def _readable(given: _Message) -> Message:
    message = Message(**fields_of(given, Message))
    if isinstance(given.content, list):
        message.content = [
            TextPart(unreadable(part.type, given.role, "messages")) if isinstance(part, Other) else part
            for part in given.content
        ]
    return message


def _thinking(body: ChatBody) -> Json:
    thinking, reasoning = body.thinking, body.reasoning
    switches = [body.enable_thinking, reasoning.enabled, thinking.type and thinking.type != "disabled"]
    budgets = [body.thinking_budget, body.thinking_token_budget, thinking.budget_tokens, reasoning.max_tokens]
    enabled, budget = (
        next((each for each in given if each is not None), None) for given in (switches, budgets)
    )
    variables = {} if enabled is None else dict.fromkeys(("enable_thinking", "thinking"), enabled)
    return {
        "reasoning_effort": body.reasoning_effort or reasoning.effort,
        "thinking_budget": budget,
        "chat_template_kwargs": variables | body.chat_template_kwargs,
    }


def _tools(body: ChatBody, toolbox: Toolbox) -> Json:
    if isinstance(body.function_call, Named):
        raise ApiError(400, "function_call asks for a function that is not in functions.", "function_call")
    for tool in body.tools:
        if isinstance(tool, _FunctionTool):
            toolbox.add(Origin("function", tool.function.name), fields_of(tool.function, Function))
        elif isinstance(tool, _CustomTool):
            custom = tool.custom
            toolbox.add(Origin("custom", custom.name), custom_tool(custom.description, custom.format))
        else:
            toolbox.leave_out(tool.type)
    choice = body.tool_choice
    if isinstance(choice, _AllowedTools):
        tools = [_chosen(tool) for tool in choice.allowed_tools.tools if not isinstance(tool, Other)]
        allowed = {"mode": choice.allowed_tools.mode, "tools": tools}
        return {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    return {"tool_choice": choice if isinstance(choice, str) else _chosen(choice)}


def _chosen(tool: _Tool) -> Json:
    if isinstance(tool, Other):
        raise hosted_choice(tool.type)
    return named_choice(tool.function.name if isinstance(tool, _FunctionTool) else tool.custom.name)


def _functions(body: ChatBody, toolbox: Toolbox) -> Json:
    """The reply to `functions` has one `function_call` in place of `tool_calls`."""
    if body.tools:
        raise ApiError(400, "Send either tools or functions.", "functions")
    for function in body.functions:
        toolbox.add(Origin("function_call", function.name), fields_of(function, Function))
    choice = body.function_call or "auto"
    return {
        "tool_choice": named_choice(choice.name) if isinstance(choice, Named) else choice,
        "parallel_tool_calls": False,
    }
