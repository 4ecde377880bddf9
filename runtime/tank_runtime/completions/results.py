"""What the Python interface returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..engine import Generation
from ..text.reply.scanning import Part
from .choices import calls_of, ranked, text_of


@dataclass(frozen=True)
class Completion:
    #: It has no special tokens and no stop string. It is empty if the bundle has no tokenizer.
    text: str
    #: The new tokens, with the one that ended them.
    token_ids: list[int]
    #: "stop" after an EOS token or a stop string; "length" at `max_tokens` or the end of the context;
    #: "tool_calls" after calls; "abort" for a stream that was closed.
    finish_reason: str
    #: The thoughts of a model that keeps them apart from its answer.
    reasoning: str = ""
    #: The calls have OpenAI's shape.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    #: If asked for, these give each new token's log-probability, and the likeliest ids in its place.
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation."""
        more = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: each for key, each in more.items() if each}


@dataclass(frozen=True)
class Score:
    token_ids: list[int]
    #: These give the log-probability of each token but the first, and the likeliest ids in its place.
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]


def completion(generation: Generation, parts: Sequence[Part], reason: str | None) -> Completion:
    tokens, logprobs, top = generation.token_ids, None, None
    if generation.request.logprobs is not None:
        logprobs = generation.logprobs[: len(tokens)]
        top = [dict(ranked(generation.top_logprobs, at)) for at in range(len(tokens))]
    text, thoughts = text_of(parts, "text"), text_of(parts, "thought")
    return Completion(text, tokens, str(reason), thoughts, calls_of(parts), logprobs, top)


def score(generation: Generation) -> Score:
    logprobs = list(generation.prompt_logprobs)
    top = [dict(ranked(generation.prompt_top_logprobs, at)) for at in range(len(logprobs))]
    return Score(generation.tokens[: generation.prompt_length], logprobs, top)
