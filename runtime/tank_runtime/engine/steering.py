"""What only some requests need: penalties, biases, a grammar's mask, and scores from raw logits."""

from __future__ import annotations

import bisect
import struct
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..device.batch import Constraints, Sampled
from .request import Request

#: A token and its log-probability. As Python's objects, a large reply's would take gigabytes.
RANKED = struct.Struct("=if")


class Steering:
    """One request's rows of `Constraints`, kept up to date a token at a time."""

    def __init__(self, request: Request, prompt: Sequence[int]) -> None:
        self._request = request
        self._penalizes = request.penalizes
        self.matcher = request.grammar.start() if request.grammar else None
        self.constrains = bool(self._penalizes or request.logit_bias or self.matcher)
        #: The device reports only the chosen token's log-probability, and that after constraints.
        self.needs_logits = request.logprobs is not None and (self.constrains or request.logprobs > 0)
        self.tokens, self.edits = array("i"), array("f")
        if request.repetition_penalty != 1:
            self.tokens.frombytes(np.unique(np.array(prompt, np.int32)).tobytes())
            self.edits = array("f", (request.repetition_penalty, 0.0)) * len(self.tokens)
        #: The prompt's tokens come first, in order. `_columns` has the places of the others.
        self._prompted = len(self.tokens)
        self._columns: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        for token, bias in request.logit_bias.items():
            self._edit(
                token, request.repetition_penalty if self._column(token) < self._prompted else 1.0, bias
            )

    def accept(self, token: int) -> None:
        if self._penalizes:
            request = self._request
            count = self._counts[token] = self._counts.get(token, 0) + 1
            penalty = request.presence_penalty + count * request.frequency_penalty
            self._edit(token, request.repetition_penalty, request.logit_bias.get(token, 0.0) - penalty)
        if self.matcher:
            self.matcher.accept(token)

    def _column(self, token: int) -> int:
        column = bisect.bisect_left(self.tokens, token, hi=self._prompted)
        if column < self._prompted and self.tokens[column] == token:
            return column
        return self._columns.setdefault(token, len(self.tokens))

    def _edit(self, token: int, divisor: float, amount: float) -> None:
        column = self._column(token)
        if column == len(self.tokens):
            self.tokens.append(token)
        self.edits[2 * column : 2 * column + 2] = array("f", (divisor, amount))


def constraints(steered: dict[int, Steering], outputs: int, vocab_size: int) -> Constraints | None:
    """For a step whose outputs, by row, have this steering. None if that changes no logit."""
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
