"""What a caller asks of the engine, and its progress."""

from __future__ import annotations

import numbers
import secrets
import struct
from collections import abc, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from .. import checks
from ..errors import RequestError
from .scheduler import Sequence
from .steering import Grammar, Steering

if TYPE_CHECKING:
    from ..detokenizer import Detokenizer

#: Below this a temperature is greedy: dividing by it would overflow.
_COLDEST = 1e-6
_HOTTEST = 1e6
_PENALTY_RANGES = {
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True)
class Request:
    prompt: abc.Sequence[int]
    #: None runs until the context is full.
    max_tokens: int | None = 32
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    #: None draws one.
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

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            checks.integer("max_tokens", self.max_tokens, 1)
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
        if self.logprobs is not None:
            checks.integer("logprobs", self.logprobs, 0)
        if self.grammar and self.ignore_eos:
            raise RequestError("ignore_eos cannot be combined with a grammar, which ends with EOS.")

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class Generation(Sequence):
    """A request in progress. The engine writes it, and one other thread may read it meanwhile."""

    __slots__ = (
        "_detokenizer", "_next_text", "_text", "end_tokens", "error", "finish_reason", "limit", "logprobs",
        "prompt_length", "request", "steering", "temperature_top_p", "top_k_seed", "top_logprobs",
        "watches_text",
    )  # fmt: skip

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        context: int,
        eos_token_ids: abc.Iterable[int],
        detokenizer: Detokenizer | None,
    ) -> None:
        super().__init__(prompt, int(request.adapter))
        self.request, self.prompt_length = request, len(prompt)
        #: The length at which it ends.
        self.limit = min(context, len(prompt) + int(request.max_tokens or context))
        self.end_tokens = frozenset(() if request.ignore_eos else eos_token_ids)
        #: Of each new token, before temperature. If the request asks for them, also before any constraint.
        self.logprobs: list[float] = []
        #: For each new token, if the request asks for any: the likeliest ids, as `steering.score` packs them.
        self.top_logprobs: list[bytes] = []
        steered = request.penalizes or request.logit_bias or request.grammar or request.logprobs
        self.steering = Steering(request, prompt) if steered else None
        #: Set last, when everything else is final. With "error", `error` says what went wrong.
        self.finish_reason: Literal["stop", "length", "abort", "error"] | None = None
        self.error: Exception | None = None

        seed = secrets.randbits(64) if request.seed is None else int(request.seed) % 2**64
        temperature = request.temperature if request.temperature >= _COLDEST else 0.0
        #: Its rows of `Sampling.temperature_top_p`, and of `Sampling.top_k_seed` with room for the position.
        self.temperature_top_p = struct.pack("=2f", temperature, request.top_p)
        self.top_k_seed = struct.pack("=i2I4x", min(request.top_k, 2**31 - 1), seed & 0xFFFFFFFF, seed >> 32)

        #: Whether each step has to look for stop strings. If not, text is made only when it is read.
        self.watches_text = bool(request.stop)
        self._detokenizer, self._next_text = detokenizer, len(prompt)
        self._text: deque[str] = deque()

    @property
    def token_ids(self) -> list[int]:
        """The new tokens, with the one that ended them."""
        return self.tokens[self.prompt_length :]

    def read_text(self) -> str:
        """The text since the last call. A call made after `finish_reason` is set gives all that is left."""
        if not self.watches_text:
            self.detokenize(final=self.finish_reason is not None)
        return "".join([self._text.popleft() for _ in range(len(self._text))])

    def detokenize(self, final: bool) -> bool:
        """Turns the newest tokens into text, and says whether that has reached a stop string."""
        if self._detokenizer is None:
            return False
        tokens = self.tokens[self._next_text :]
        self._next_text += len(tokens)
        self._text.extend([self._detokenizer.push(token) for token in tokens if token not in self.end_tokens])
        if final:
            self._text.append(self._detokenizer.flush())
        return self._detokenizer.stopped
