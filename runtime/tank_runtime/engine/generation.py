"""A request in progress: its tokens, its text and how it ended."""

from __future__ import annotations

import math
import secrets
import struct
from collections import abc, deque
from typing import TYPE_CHECKING, Literal

from ..errors import not_finite
from .logits_processors import LogitsProcessors
from .request import Request
from .state.pictures import PromptPictures
from .state.sequence import ENDLESS, Sequence

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ..text.detokenizer import Detokenizer
    from ..text.reply.channels import Aside

FinishReason = Literal["stop", "length", "abort", "error"]
#: Below this a temperature is greedy: dividing by it would overflow.
_COLDEST = 1e-6


class Generation(Sequence):
    """A request in progress. The engine writes it, and one other thread may read it meanwhile."""

    __slots__ = (
        "_detokenizer", "_next_text", "_text", "embedding", "end_tokens", "error", "finish_reason",
        "logits_processors", "logprobs", "prompt_length", "prompt_logprobs", "prompt_top_logprobs", "request",
        "temperature_top_p", "top_k_seed", "top_logprobs", "wanted_end", "watches_text",
    )  # fmt: skip

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        context: int,
        eos_token_ids: abc.Iterable[int],
        detokenizer: Detokenizer | None,
        pictures: PromptPictures | None = None,
    ) -> None:
        super().__init__(prompt, int(request.adapter), request.cache_salt)
        self.request, self.prompt_length, self.pictures = request, len(prompt), pictures
        self.limit = min(
            context, len(prompt) + (context if request.max_tokens is None else int(request.max_tokens))
        )
        self.end_tokens = frozenset((*(() if request.ignore_eos else eos_token_ids), *request.stop_token_ids))
        #: The log-probability of each new token, before temperature.
        #: If the request asks for log-probabilities, they are also before any constraint.
        self.logprobs: list[float] = []
        #: For each new token, the likeliest ids packed as `TOP_LOGPROB`, if the request asks for any.
        self.top_logprobs: list[bytes] = []
        #: The same two for each token of the prompt but the first, if the request asks for them.
        self.prompt_logprobs: list[float] = []
        self.prompt_top_logprobs: list[bytes] = []
        #: The pooled vector, if the request asks for one.
        self.embedding: NDArray[np.float32] | None = None
        #: Scores or an embedding are wanted from `first_wanted` up to this position, unless it is 0.
        self.wanted_end = 0
        if wanted := _wanted_positions(request, len(prompt)):
            self.first_wanted, self.wanted_end = wanted.start, wanted.stop
            self.wants_logits = not request.pooling
        edits = request.penalizes or request.logit_bias or request.grammar or request.min_tokens
        self.logits_processors = None
        if edits or request.min_p or request.logprobs:
            self.logits_processors = LogitsProcessors(request, prompt, self.end_tokens)
        #: This is set last, when everything else is final. With "error", `error` says what went wrong.
        self.finish_reason: FinishReason | None = None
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

    @property
    def detokenizer(self) -> Detokenizer | None:
        return self._detokenizer

    def append(self, token: int, logprob: float, top_logprobs: bytes | None) -> FinishReason | None:
        """Adds a token, and returns why the generation has to end there, if it has to.

        Raises `NumericError` if the logits were not finite, and `RequestError` if its grammar gives up.
        """
        tokens = self.tokens
        if not math.isfinite(logprob):
            raise not_finite(len(tokens) - 1)
        if len(tokens) == self.limit:  # The request only reads its prompt.
            return "length"
        if top_logprobs:
            self.top_logprobs.append(top_logprobs)
        self.logprobs.append(logprob)
        tokens.append(token)
        if token in self.end_tokens or (self.watches_text and self.detokenize(final=False)):
            return "stop"
        if len(tokens) == self.limit:
            return "length"
        if self.logits_processors:
            self.logits_processors.accept(token)
        return None

    def mark_read(self, count: int) -> None:
        """Records that the next `count` wanted positions of the prompt have their results."""
        self.first_wanted += count
        if self.first_wanted == self.wanted_end:
            self.first_wanted, self.wanted_end, self.wants_logits = ENDLESS, 0, False

    def finish(self, reason: FinishReason) -> None:
        # The text that was held back may complete a stop string.
        if self.watches_text and self.detokenize(final=True) and reason == "length":
            reason = "stop"
        self.finish_reason = reason

    def read_text(self) -> str:
        """The text since the last call. A call made after `finish_reason` is set gives all that is left."""
        if not self.watches_text:
            self.detokenize(final=self.finish_reason is not None)
        return "".join([self._text.popleft() for _ in range(len(self._text))])

    def read_asides(self) -> list[Aside]:
        """The thoughts and calls of a reply in channels, as far as `read_text` has come."""
        channels = self._detokenizer and self._detokenizer.channels
        return [channels.asides.popleft() for _ in range(len(channels.asides))] if channels else []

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


#: Ends a generation with an error.
Fail = abc.Callable[[Generation, Exception], None]


def _wanted_positions(request: Request, length: int) -> range:
    """The positions of the prompt whose logits or hidden states the request asks for."""
    if request.pooling:
        return {"first": range(1), "last": range(length - 1, length), "mean": range(length)}[request.pooling]
    return range(0 if request.prompt_logprobs is None else length - 1)
