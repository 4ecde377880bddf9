"""The bodies of OpenAI's completions, into which other protocols are put. Other fields are refused."""

# msgspec gives each struct its own empty default.
# ruff: noqa: RUF012

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ...text.messages import (
    Chat,
    Closed,
    Effort,
    Function,
    Json,
    Messages,
    Named,
    S,
    Structure,
    ToolChoice,
    Tools,
    checked,
)
from ..errors import ApiError

#: The most sequences that one request may ask for, over all its prompts.
MAX_CHOICES = 128

Count = Annotated[int, Meta(ge=0)]
#: -1 is the rest of the context.
_Length = Annotated[int, Meta(ge=-1)]
_Top = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(max_length=1000)]
Stops = Annotated[list[_Stop], Meta(max_length=32)]


class StreamOptions(Closed):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class NamedSchema(Closed):
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Sampling(Closed, kw_only=True):
    """What every protocol takes."""

    model: str | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: _Stop | Stops = []
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] = []
    min_tokens: Count = 0
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Annotated[dict[int, float], Meta(max_length=1024)] = {}
    stream: bool = False
    stream_options: StreamOptions | None = None
    structured_outputs: Structure | None = None
    #: Labels, and wishes about storage and speed. They ask nothing of the reply.
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, str | None] | None = None
    store: bool = False
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Json | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    @property
    def pads_events(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_obfuscation)


class Body(Sampling, kw_only=True):
    max_tokens: _Length | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    response_format: ResponseFormat | None = None
    prompt_logprobs: _Top | None = None
    return_token_ids: bool = False
    #: vLLM's earlier names for the fields of `structured_outputs`.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None

    @property
    def structures(self) -> dict[str, Structure]:
        """The constraints on the answer, by the parameter that gives each."""
        guided = {name: getattr(self, f"guided_{name}") for name in ("json", "regex", "choice", "grammar")}
        found = {
            f"guided_{name}": Structure(**{name: each}) for name, each in guided.items() if each is not None
        }
        if self.structured_outputs:
            found["structured_outputs"] = self.structured_outputs
        if wanted := self.response_format:
            if (wanted.type == "json_schema") != (wanted.json_schema is not None):
                message = 'response_format has a json_schema exactly when its type is "json_schema".'
                raise ApiError(400, message, "response_format")
            schema = wanted.json_schema.schema if wanted.json_schema else None
            if wanted.type != "text":
                found["response_format"] = Structure(schema, json_object=schema is None)
        return found


class CompletionBody(Body, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    add_special_tokens: bool = True
    logprobs: _Top | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: str = ""


class ChatBody(Body, kw_only=True):
    #: From here to `continue_final_message`, these are a `Chat`.
    messages: Messages
    tools: Tools = []
    unlisted_tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_budget: Annotated[int, Meta(ge=0)] | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    max_completion_tokens: _Length | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    #: What `tools` and `tool_choice` were once called.
    functions: Annotated[list[Function], Meta(max_length=128)] = []
    function_call: Literal["none", "auto"] | Named | None = None
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    #: It could only make the same reply quicker.
    prediction: Json | None = None

    @property
    def chat(self) -> Chat:
        return Chat(**fields_of(self, Chat))


def fields_of(body: msgspec.Struct, kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {name: getattr(body, name) for name in kind.__struct_fields__}


def parse_object(raw: bytes) -> Json:
    try:
        return msgspec.json.decode(raw, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"The body must be a JSON object: {error}.") from None


def parse(raw: bytes, kind: type[S]) -> S:
    """A field that is null counts as absent."""
    return checked(parse_object(raw), kind)
