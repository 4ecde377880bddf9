"""What only some requests need: penalties, biases, a grammar's mask, and scores from raw logits."""

from __future__ import annotations

import bisect
import math
import struct
from array import array
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from ..device.batch import Constraints, Sampled
from .request import Request

#: A token and its log-probability. As Python's objects, a large reply's would take gigabytes.
RANKED = struct.Struct("=if")


class Steering:
    """One request's rows of `Constraints`, kept up to date a token at a time."""

    def __init__(self, request: Request, prompt: Sequence[int], ends: Collection[int]) -> None:
        self._request = request
        self._penalizes = request.penalizes
        self.matcher = request.grammar.start() if request.grammar else None
        #: The tokens that would end the reply too soon, and how many more it needs.
        self._early, self._lacking = ends if request.min_tokens else (), request.min_tokens
        self.constrains = bool(self._penalizes or request.logit_bias or self.matcher or self._early)
        #: Its value of `Sampling.reach`.
        self.reach = -request.temperature * math.log(request.min_p) if request.min_p else math.inf
        #: The device reports only the chosen token's log-probability, and that after constraints.
        self.needs_logits = request.logprobs is not None and bool(
            self.constrains or request.min_p or request.logprobs
        )
        self.top = request.logprobs or 0
        self.tokens, self.edits = array("i"), array("f")
        if request.repetition_penalty != 1:
            self.tokens.frombytes(np.unique(np.array(prompt, np.int32)).tobytes())
            self.edits = array("f", (request.repetition_penalty, 0.0)) * len(self.tokens)
        #: The prompt's tokens come first, in order. `_columns` has the places of the others.
        self._prompted = len(self.tokens)
        self._columns: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        for token in (*request.logit_bias, *self._early):
            self._edit(token)

    def accept(self, token: int) -> None:
        if self._penalizes:
            self._counts[token] = self._counts.get(token, 0) + 1
            self._edit(token)
        self._lacking -= 1
        for end in () if self._lacking else self._early:
            self._edit(end)
        if self.matcher:
            self.matcher.accept(token)

    def _column(self, token: int) -> int:
        column = bisect.bisect_left(self.tokens, token, hi=self._prompted)
        if column < self._prompted and self.tokens[column] == token:
            return column
        return self._columns.setdefault(token, len(self.tokens))

    def _edit(self, token: int) -> None:
        request, column, count = self._request, self._column(token), self._counts.get(token, 0)
        if column == len(self.tokens):
            self.tokens.append(token)
        divisor = request.repetition_penalty if count or column < self._prompted else 1.0
        amount = request.logit_bias.get(token, 0.0)
        amount -= request.presence_penalty + count * request.frequency_penalty if count else 0
        amount = -math.inf if self._lacking > 0 and token in self._early else amount
        self.edits[2 * column : 2 * column + 2] = array("f", (divisor, amount))


def reach(steered: dict[int, Steering], outputs: int) -> NDArray[np.float32] | None:
    """For a step whose outputs, by row, have this steering. None if none has a min-p."""
    if not (finite := {row: each.reach for row, each in steered.items() if each.reach < math.inf}):
        return None
    values = np.full(outputs, np.inf, np.float32)
    values[list(finite)] = list(finite.values())
    return values


def constraints(steered: dict[int, Steering], outputs: int, vocab_size: int) -> Constraints | None:
    """Likewise. None if that changes no logit."""
    if not any(steering.constrains for steering in steered.values()):
        return None
    width = max(1, *(len(steering.tokens) for steering in steered.values()))
    tokens, edits = np.full((outputs, width), -1, np.int32), np.zeros((outputs, 2 * width), np.float32)
    mask = np.full((outputs, -(-vocab_size // 32)), -1, np.int32)
    for row, steering in steered.items():
        tokens[row, : len(steering.tokens)] = steering.tokens
        edits[row, : len(steering.edits)] = steering.edits
        if steering.matcher:
            mask[row] = np.frombuffer(steering.matcher.mask, np.int32, mask.shape[1])
    return Constraints(tokens, edits.reshape(outputs, width, 2), mask)


def score(result: Sampled, kept: int, token: int, top: int) -> tuple[float, bytes]:
    """The log-probability of `token`, and the `top` likeliest tokens with theirs, each packed as `RANKED`."""
    if result.logits is not None:
        return _score_logits(result.logits[kept], token, top)
    assert result.best is not None and result.scores is not None
    chosen, *scores = result.scores[kept, : 1 + top].tolist()
    return chosen, b"".join(map(RANKED.pack, result.best[kept].tolist(), scores))


def _score_logits(logits: NDArray[np.float32], token: int, top: int) -> tuple[float, bytes]:
    with np.errstate(invalid="ignore"):
        logprobs = logits - logits.max()
        logprobs -= np.log(np.exp(logprobs).sum())
    best = np.argpartition(logprobs, -top)[-top:].tolist() if top else []
    ranked = sorted(((id_, float(logprobs[id_])) for id_ in best), key=lambda pair: (-pair[1], pair[0]))
    return float(logprobs[token]), b"".join([RANKED.pack(*pair) for pair in ranked])
