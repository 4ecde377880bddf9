"""The bodies of requests. A field that is not listed here is refused."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from .errors import ApiError

#: The most sequences that one request may ask for, over all its prompts.
MAX_CHOICES = 128

_Count = Annotated[int, Meta(ge=1)]
_Top = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1000)]
_Name = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]


class _Closed(Struct, forbid_unknown_fields=True):
    pass


class StreamOptions(_Closed):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class NamedSchema(_Closed):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(_Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Function(_Closed, omit_defaults=True):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Closed):
    type: Literal["function"]
    function: Function


class FunctionName(_Closed):
    name: str


class ToolChoice(_Closed):
    type: Literal["function"]
    function: FunctionName


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class FunctionCall(Struct):
    name: str
    arguments: str


class CustomCall(Struct):
    name: str
    input: str


class ToolCall(Struct):
    id: str
    function: FunctionCall | None = None
    custom: CustomCall | None = None
    type: Literal["function", "custom"] = "function"


class Message(Struct):
    """Open to other fields, as clients send a reply back with whatever they added to it."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[TextPart | RefusalPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    refusal: str | None = None
    #: Clients use either name, and some put objects of their own there.
    reasoning_content: Any = None
    reasoning: Any = None
    audio: None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content) or self.refusal or ""
        return self.content or self.refusal or ""

    @property
    def thoughts(self) -> str:
        given = (self.reasoning_content, self.reasoning)
        return next((text for text in given if text and isinstance(text, str)), "")


class Body(_Closed, kw_only=True):
    model: str | None = None
    max_tokens: _Count | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=32)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Annotated[dict[int, float], Meta(max_length=1024)] = {}
    response_format: ResponseFormat | None = None
    ignore_eos: bool = False
    return_token_ids: bool = False
    #: Labels for the client's own use. They ask nothing of the reply.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionBody(Body, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: _Top | None = None
    echo: bool = False
    best_of: _Count | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    tools: Annotated[list[Tool], Meta(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    store: bool = False


B = TypeVar("B", bound=Body)


def parse(raw: bytes, kind: type[B]) -> B:
    """A field that is null counts as absent."""
    try:
        fields = msgspec.json.decode(raw, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"The body must be a JSON object: {error}.") from None
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in fields:
        if name not in kind.__struct_fields__:
            raise unsupported(name[:100])
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        place = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise ApiError(400, f"{error}.".replace("`$.", "`"), place[1] if place else None) from None


def unsupported(param: str, what: str | None = None) -> ApiError:
    message = f"{what or param} is not supported. Leave it out of the request."
    return ApiError(400, message, param, "unsupported_parameter")
