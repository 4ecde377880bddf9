"""The fields that the protocols share, and the one form into which each puts a chat."""

# msgspec gives each struct its own empty default.
# ruff: noqa: RUF012

from __future__ import annotations

import hashlib
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from ...text.messages import Chat, Closed, Json, Structure, checked
from ..errors import ApiError
from .tools import Origin, Toolbox

#: The most sequences that one request may ask for, over all its prompts.
MAX_CHOICES = 128

Count = Annotated[int, Meta(ge=0)]
#: -1 is the rest of the context.
Length = Annotated[int, Meta(ge=-1)]
Top = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(max_length=1000)]
Stops = Annotated[list[_Stop], Meta(max_length=32)]

#: These would change the answer. Each is given with the value that asks for nothing. A route refuses those
#: that it has no field for.
_UNSUPPORTED: Json = {
    **dict.fromkeys(
        [
            # Fields of tank's other routes.
            "max_tokens", "max_completion_tokens", "max_output_tokens", "response_format", "text",
            "stop_sequences", "system", "instructions", "prompt", "suffix", "tools", "reasoning_effort",
            "previous_response_id", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
            # OpenAI's and Anthropic's.
            "audio", "web_search_options", "moderation", "conversation", "container", "compaction", "thread",
            # vLLM's and llama.cpp's.
            "bad_words", "allowed_token_ids", "logits_processors", "truncate_prompt_tokens", "chat_template",
            "documents", "prompt_embeds", "grammar", "json_schema", "lora",
        ]
    ),
    **dict.fromkeys(["logprobs", "echo", "use_beam_search", "include_stop_str_in_output"], False),
    **dict.fromkeys(["top_a", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"], 0),
    **dict.fromkeys(["n", "best_of", "length_penalty", "repeat_penalty", "typical_p", "tfs_z"], 1),
    **dict.fromkeys(["n_predict", "top_n_sigma"], -1),
    "skip_special_tokens": True,
}  # fmt: skip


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
    unsupported: ClassVar[Json] = {"schema": None}

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Owned(Closed, kw_only=True):
    """The fields that keep one client's pages in the prefix cache from another's."""

    cache_salt: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    metadata: Json | None = None

    @property
    def end_user(self) -> bytes:
        ids = [self.user, self.safety_identifier, (self.metadata or {}).get("user_id")]
        return hashlib.sha256(msgspec.json.encode(ids)).digest()


class Sampling(Owned, kw_only=True):
    """What every protocol takes."""

    unsupported: ClassVar[Json] = _UNSUPPORTED

    model: str | None = None
    #: Where one of these seven is None, the model's own default applies.
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: _Stop | Stops = []
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] = []
    min_tokens: Count = 0
    ignore_eos: bool = False
    logit_bias: Annotated[dict[int, float], Meta(max_length=1024)] = {}
    stream: bool = False
    stream_options: StreamOptions | None = None
    structured_outputs: Structure | None = None
    #: Only /v1/responses stores anything.
    store: bool = True
    #: These ask nothing of the reply.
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
    max_tokens: Length | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    response_format: ResponseFormat | None = None
    prompt_logprobs: Top | None = None
    return_token_ids: bool = False
    #: vLLM's earlier names for the fields of `structured_outputs`.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None

    @property
    def structures(self) -> dict[str, Structure]:
        """Returns the constraints on the answer, by the parameter that gives each."""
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
    logprobs: Top | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: str = ""


class ChatRequest(Body, kw_only=True):
    """A chat from any protocol."""

    chat: Chat
    #: How many of the likeliest tokens to give with each token's log-probability. None asks for neither.
    logprobs: int | None = None
    origins: dict[str, Origin] = {}


def chat_fields(body: Sampling, toolbox: Toolbox, **chat: Any) -> Json:
    """Returns the fields of a `ChatRequest` that every protocol makes alike. `chat` has those of a `Chat`."""
    shared = fields_of(body, Body if isinstance(body, Body) else Sampling)
    return shared | {"chat": checked(chat | toolbox.chat_fields(), Chat), "origins": toolbox.origins}


def fields_of(body: msgspec.Struct, kind: type[msgspec.Struct]) -> Json:
    return {name: getattr(body, name) for name in kind.__struct_fields__}
