"""What a step gives for the tokens of a prompt: their log-probabilities, or their embedding."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from ..device.batch import Sampled, Scoring
from ..errors import not_finite
from .generation import Fail, Generation
from .packing import Packed, Run

if TYPE_CHECKING:
    from ..device.session import Cache, Session


class PromptReader:
    """Collects one kind of result for some rows of one step."""

    #: The layers whose input the forward pass has to keep.
    streams: tuple[int, ...] = ()

    def extend(self, scoring: Scoring | None) -> Scoring | None:
        """Adds to what the sampler scores."""
        return scoring

    def read(self, result: Sampled, fail: Fail) -> None:
        """Gives each generation its results, or fails it, once the step has run."""
        raise NotImplementedError


def prompt_readers(session: Session, cache: Cache, packed: Packed) -> list[PromptReader]:
    """The readers that a step needs. They may add outputs to it."""
    runs = [
        Run(each, each.computed, row, 1, ()) for row, each in enumerate(packed.decodes) if each.wanted_end
    ]
    runs += [run for run in packed.runs if run.generation.wanted_end]
    if not runs:
        return []
    scored, pooled = dict[Generation, range](), dict[Generation, range]()
    for run in runs:
        each, offset = run.generation, run.row - run.start
        if rows := range(offset + max(each.first_wanted, run.start), offset + min(each.wanted_end, run.end)):
            (scored if each.wants_logits else pooled)[each] = rows
    readers: list[PromptReader] = [_Scores(packed, scored)] if scored else []
    if pooled:
        readers.append(_Embeddings(session, cache, len(packed.batch.rows), pooled))
    return readers


class _Scores(PromptReader):
    """The log-probability of the prompt's next token, for each row."""

    def __init__(self, packed: Packed, rows: dict[Generation, range]) -> None:
        self._outputs, self._count = packed.add_outputs(rows), len(packed.batch.outputs)
        self._next_tokens = {
            each: each.tokens[each.first_wanted + 1 : each.first_wanted + 1 + len(own)]
            for each, own in rows.items()
        }

    def extend(self, scoring: Scoring | None) -> Scoring:
        scoring = scoring or Scoring([], 0)
        self._first, given = len(scoring.kept), np.full(self._count, -1, np.int32)
        given[self._outputs] = [token for tokens in self._next_tokens.values() for token in tokens]
        top = max(scoring.top or 0, *(each.request.prompt_logprobs or 0 for each in self._next_tokens))
        return Scoring([*scoring.kept, *self._outputs], top, given)

    def read(self, result: Sampled, fail: Fail) -> None:
        first = self._first
        for generation, tokens in self._next_tokens.items():
            for index, token in enumerate(tokens, first):
                logprob, top_logprobs = result.score(index, token, generation.request.prompt_logprobs or 0)
                if not math.isfinite(logprob):
                    fail(generation, not_finite(len(generation.prompt_logprobs)))
                    break
                if top_logprobs:
                    generation.prompt_top_logprobs.append(top_logprobs)
                generation.prompt_logprobs.append(logprob)
            first += len(tokens)
            generation.mark_read(len(tokens))


class _Embeddings(PromptReader):
    """The sum, or the mean, of the rows' final hidden states."""

    def __init__(self, session: Session, cache: Cache, row_count: int, rows: dict[Generation, range]) -> None:
        self._session, self._cache, self._row_count, self._rows = session, cache, row_count, rows
        self.streams = (session.model.layers,)

    def read(self, result: Sampled, fail: Fail) -> None:
        wanted = [row for rows in self._rows.values() for row in rows]
        vectors = self._session.hidden(self._cache, self._row_count, wanted)
        for generation, rows in self._rows.items():
            own, vectors = vectors[: len(rows)], vectors[len(rows) :]
            if not (finite := np.isfinite(own).all(1)).all():
                fail(generation, not_finite(generation.first_wanted + int(finite.argmin()), "hidden states"))
                continue
            total = own.sum(0)
            if generation.request.pooling == "mean":
                total /= generation.prompt_length
            generation.embedding = total if generation.embedding is None else generation.embedding + total
            generation.mark_read(len(rows))
