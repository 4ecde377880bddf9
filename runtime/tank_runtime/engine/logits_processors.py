"""What changes a request's logits before sampling: penalties, biases, min-p and a grammar's mask."""

from __future__ import annotations

import bisect
import math
from array import array
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ..device.batch import Constraints
from .request import Request


class LogitsProcessors:
    """One request's rows of `Constraints`, kept up to date a token at a time."""

    def __init__(self, request: Request, prompt: Sequence[int], end_tokens: Collection[int]) -> None:
        self._request = request
        self._penalizes = request.penalizes
        self.matcher = request.grammar.start() if request.grammar else None
        #: These tokens are ruled out until the reply has `min_tokens`.
        self._early_ends = end_tokens if request.min_tokens else ()
        self._tokens_owed = request.min_tokens
        self.constrains = bool(self._penalizes or request.logit_bias or self.matcher or self._early_ends)
        self.min_p_gap = -request.temperature * math.log(request.min_p) if request.min_p else math.inf
        #: How many of the likeliest tokens are scored from the raw logits, or None to score nothing there.
        #: Sampling reports only the chosen token's log-probability, and that after constraints.
        self.top_logprobs = request.logprobs if self.constrains or request.min_p or request.logprobs else None
        self.tokens, self.edits = array("i"), array("f")
        if request.repetition_penalty != 1:
            self.tokens.frombytes(np.unique(np.array(prompt, np.int32)).tobytes())
            self.edits = array("f", (request.repetition_penalty, 0.0)) * len(self.tokens)
        #: The prompt's tokens take the first columns, in order. `_columns` has the places of the others.
        self._prompt_columns = len(self.tokens)
        self._columns: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        for token in (*request.logit_bias, *self._early_ends):
            self._edit(token)

    def accept(self, token: int) -> None:
        if self._penalizes:
            self._counts[token] = self._counts.get(token, 0) + 1
            self._edit(token)
        self._tokens_owed -= 1
        if self._tokens_owed == 0:
            for end in self._early_ends:
                self._edit(end)
        if self.matcher:
            self.matcher.accept(token)

    def _column(self, token: int) -> int:
        column = bisect.bisect_left(self.tokens, token, hi=self._prompt_columns)
        if column < self._prompt_columns and self.tokens[column] == token:
            return column
        return self._columns.setdefault(token, len(self.tokens))

    def _edit(self, token: int) -> None:
        request, column, count = self._request, self._column(token), self._counts.get(token, 0)
        if column == len(self.tokens):
            self.tokens.append(token)
        divisor = request.repetition_penalty if count or column < self._prompt_columns else 1.0
        amount = request.logit_bias.get(token, 0.0)
        if count:
            amount -= request.presence_penalty + count * request.frequency_penalty
        if self._tokens_owed > 0 and token in self._early_ends:
            amount = -math.inf
        self.edits[2 * column : 2 * column + 2] = array("f", (divisor, amount))


def min_p_gaps(by_row: Mapping[int, LogitsProcessors], outputs: int) -> NDArray[np.float32] | None:
    """`Sampling.min_p_gap` for a step with so many outputs, or None if no row has a min-p."""
    if not (finite := {row: each.min_p_gap for row, each in by_row.items() if each.min_p_gap < math.inf}):
        return None
    values = np.full(outputs, np.inf, np.float32)
    values[list(finite)] = list(finite.values())
    return values


def constraints(by_row: Mapping[int, LogitsProcessors], outputs: int, vocab_size: int) -> Constraints | None:
    """The constraints of a step with so many outputs, or None if they would change no logit."""
    if not any(each.constrains for each in by_row.values()):
        return None
    width = max(1, *(len(each.tokens) for each in by_row.values()))
    tokens, edits = np.full((outputs, width), -1, np.int32), np.zeros((outputs, 2 * width), np.float32)
    mask = np.full((outputs, -(-vocab_size // 32)), -1, np.int32)
    for row, each in by_row.items():
        tokens[row, : len(each.tokens)] = each.tokens
        edits[row, : len(each.edits)] = each.edits
        if each.matcher:
            mask[row] = np.frombuffer(each.matcher.mask, np.int32, mask.shape[1])
    return Constraints(tokens, edits.reshape(outputs, width, 2), mask)
