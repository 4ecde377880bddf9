"""What a caller asks of the engine."""

from __future__ import annotations

import numbers
from collections import abc
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from .. import checks
from ..errors import RequestError
from ..media.picture import Picture
from ..text.reply.thoughts import Markup

_HOTTEST = 1e6
_PENALTY_RANGES = {
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


class Matcher(Protocol):
    """One sequence's place in a grammar."""

    @property
    def mask(self) -> bytes:
        """The tokens that may come next, as a row of `Constraints.mask`. At least one may.

        It is empty while it is being computed elsewhere. The sequence then sits out the steps.
        """

    def accept(self, token: int) -> None:
        """Moves past a token. Raises `RequestError` if the grammar cannot go on."""

    def wait(self, seconds: float) -> None:
        """Waits up to this long for an empty `mask` to be filled. Raises as `accept` does."""


class Grammar(Protocol):
    def start(self) -> Matcher: ...


@dataclass(frozen=True)
class Request:
    prompt: abc.Sequence[int]
    #: With None the reply may fill the context, and with 0 the prompt is only read.
    max_tokens: int | None = 32
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    #: With None, a random seed is used.
    seed: int | None = None
    stop: abc.Sequence[str] = ()
    ignore_eos: bool = False
    #: A slot of the session's adapters, or -1 for none.
    adapter: int = -1
    #: Subtracted from the logit of each token that the reply already has: once, and for each time.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    #: Divides the positive logits, and multiplies the negative ones, of the prompt's and the reply's tokens.
    repetition_penalty: float = 1.0
    #: Added to the logits of these token ids.
    logit_bias: abc.Mapping[int, float] = field(default_factory=dict)
    #: Asks for the model's own log-probabilities: of each new token, and of this many likeliest ones.
    logprobs: int | None = None
    grammar: Grammar | None = None
    #: How thoughts and calls are written in the reply, if it may have any.
    markup: Markup | None = None
    #: Rules out the tokens that are less likely than this share of the likeliest, after temperature.
    min_p: float = 0.0
    #: No token and no stop string ends the reply before it has so many.
    min_tokens: int = 0
    #: They end the reply as EOS does, even with `ignore_eos`.
    stop_token_ids: abc.Sequence[int] = ()
    #: As `logprobs`, for each token of the prompt but the first.
    prompt_logprobs: int | None = None
    #: Asks for an embedding of the prompt.
    pooling: Literal["last", "mean", "first"] | None = None
    #: Requests share cached state only if their salts are equal, so one cannot probe for another's prompt.
    cache_salt: bytes = b""
    #: The pictures that the prompt has tokens for, in its order.
    pictures: abc.Sequence[Picture] = ()

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            checks.integer("max_tokens", self.max_tokens, 0)
        checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is {self.min_tokens}, but max_tokens is {self.max_tokens}.")
        if not (_is_real(self.min_p) and 0 <= self.min_p <= 1):
            raise RequestError(f"min_p must be from 0 to 1, not {self.min_p!r}.")
        if not isinstance(self.stop_token_ids, list | tuple):
            raise RequestError(f"stop_token_ids must be a list, not {self.stop_token_ids!r}.")
        for token in self.stop_token_ids:
            checks.integer("A token id in stop_token_ids", token, 0)
        if not (_is_real(self.temperature) and 0 <= self.temperature <= _HOTTEST):
            raise RequestError(f"temperature must be from 0 to {_HOTTEST:,.0f}, not {self.temperature!r}.")
        checks.integer("top_k", self.top_k, 0)
        if not (_is_real(self.top_p) and 0 < self.top_p <= 1):
            raise RequestError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        if self.seed is not None:
            checks.integer("seed", self.seed)
        if not isinstance(self.stop, list | tuple) or not all(isinstance(s, str) and s for s in self.stop):
            raise RequestError(f"stop must hold strings that are not empty, not {self.stop!r}.")
        checks.integer("adapter", self.adapter, -1)
        for name, (low, high) in _PENALTY_RANGES.items():
            if not (_is_real(value := getattr(self, name)) and low <= value <= high):
                raise RequestError(f"{name} must be from {low} to {high}, not {value!r}.")
        for token, bias in self.logit_bias.items():
            checks.integer("A token id in logit_bias", token, 0)
            if not (_is_real(bias) and -100 <= bias <= 100):
                raise RequestError(f"logit_bias must hold values from -100 to 100, not {bias!r}.")
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 0)
        if not isinstance(self.cache_salt, bytes):
            raise RequestError(f"cache_salt must be bytes, not {type(self.cache_salt).__name__}.")
        if self.pooling and (self.max_tokens != 0 or self.prompt_logprobs is not None):
            raise RequestError("An embedding comes with no tokens and no log-probabilities.")
        if self.grammar and self.min_tokens:
            raise RequestError(
                "min_tokens cannot be combined with a grammar, which decides where a reply ends."
            )
        if self.grammar and self.ignore_eos:
            raise RequestError("ignore_eos cannot be combined with a grammar, which ends with EOS.")

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
