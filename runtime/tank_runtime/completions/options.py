"""The keywords of `Model.generate` and `Model.chat`, as requests to the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec

from ..errors import RequestError

if TYPE_CHECKING:
    from ..text.messages import Chat


class LogitOptions(TypedDict, total=False):
    """These go to the fields of `Request` with the same names."""

    min_p: float
    min_tokens: int
    stop_token_ids: Sequence[int]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    logprobs: int | None


class Constraint(TypedDict, total=False):
    json_schema: dict[str, Any] | str
    regex: str
    choice: Sequence[str]
    grammar: str


class Options(LogitOptions, Constraint, total=False):
    pass


class Conversation(TypedDict, total=False):
    """These go to the fields of `Chat` with the same names."""

    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    reasoning_effort: str
    thinking_budget: int
    chat_template_kwargs: Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool


class Sampling(TypedDict, total=False):
    """`generate` also takes these by position, in that order."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool


class ChatOptions(Sampling, Options, Conversation, total=False):
    pass


def _given(options: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {name: options[name] for name in kind.__annotations__ if options.get(name) is not None}


def request_settings(options: Mapping[str, Any], chat: bool) -> dict[str, Any]:
    """Returns the keywords of a `Request`, and refuses an unknown option."""
    known = {*Sampling.__annotations__, *(ChatOptions if chat else Options).__annotations__}
    if unknown := options.keys() - known:
        raise RequestError(f"There is no option {min(unknown)!r}. Use: {', '.join(sorted(known))}.")
    if not isinstance(options.get("logit_bias", {}), Mapping | None):
        raise RequestError("logit_bias must map token ids to numbers.")
    sampling = {name: options[name] for name in Sampling.__annotations__ if name in options}
    stop = sampling.get("stop")
    stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
    return {"max_tokens": None, **sampling, **_given(options, LogitOptions), "stop": stops}


def answer_rule(options: Mapping[str, Any]) -> str:
    """Returns the rule that the answer must fit, or "" for any text."""
    if not (given := _given(options, Constraint)):
        return ""
    from ..text.grammars.structures import structure_rule
    from ..text.messages import Structure, checked

    fields = {name.removesuffix("_schema"): each for name, each in given.items()}
    return structure_rule(checked(_as_sent(fields), Structure))


def as_chat(messages: object, options: Mapping[str, Any]) -> Chat:
    from ..text.messages import Chat, checked

    return checked(_as_sent({"messages": messages, **_given(options, Conversation)}), Chat)


def _as_sent(fields: dict[str, Any]) -> dict[str, Any]:
    """Takes the fields through JSON, so that Python and the server accept the same values."""
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=dict[str, Any])
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(
            f"Messages, tools and constraints must be JSON, with valid Unicode: {error}."
        ) from None
