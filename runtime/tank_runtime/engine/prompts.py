"""What a step gives for the tokens of a prompt: their log-probabilities, or their embedding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..device.batch import Sampled, Scoring
from .generation import Generation
from .packing import Packed
from .steering import score


def with_prompts(scoring: Scoring, packed: Packed) -> Scoring:
    """Adds the outputs that are to score a prompt's next token."""
    given, kept, top = np.full(len(packed.batch.outputs), -1, np.int32), scoring.kept.copy(), scoring.top or 0
    for generation, first, count in packed.scored:
        given[first : first + count] = generation.tokens[generation.unread + 1 :][:count]
        kept += range(first, first + count)
        top = max(top, generation.request.prompt_logprobs or 0)
    return Scoring(kept, top, given)


def take_scores(packed: Packed, result: Sampled, kept: int, vocab_size: int) -> list[Generation]:
    """`kept` is where those outputs begin in `result`. Returns those whose logits are not finite."""
    failed = []
    for generation, _, count in packed.scored:
        top = min(generation.request.prompt_logprobs or 0, vocab_size)
        for i, token in enumerate(generation.tokens[generation.unread + 1 :][:count], kept):
            logprob, ranked = score(result, i, token, top)
            if math.isnan(logprob):
                failed.append(generation)
                break
            generation.prompt_top_logprobs += [ranked] * bool(top)
            generation.prompt_logprobs.append(logprob)
        kept += count
        generation.unread += count
        if generation.unread == generation.prompt_length - 1:
            generation.scored, generation.unread = False, generation.limit
    return failed


def pooled_rows(packed: Packed) -> dict[Generation, range]:
    """The rows that go into embeddings."""
    spans = [(each, each.computed, row, 1) for row, each in enumerate(packed.singles) if each.request.pooling]
    spans += [run[:4] for run in packed.runs if run.generation.request.pooling]
    wanted = {}
    for each, start, row, count in spans:
        end = min(start + count, 1 if each.request.pooling == "first" else each.prompt_length)
        wanted[each] = range(row + max(each.unread - start, 0), row + end - start)
    return {each: rows for each, rows in wanted.items() if rows}


def take_embeddings(
    wanted: dict[Generation, range], hidden: Callable[[Sequence[int]], NDArray[np.float32]]
) -> None:
    vectors = hidden([row for rows in wanted.values() for row in rows])
    for generation, rows in wanted.items():
        total, vectors = vectors[: len(rows)].sum(0), vectors[len(rows) :]
        total /= generation.prompt_length if generation.request.pooling == "mean" else 1
        generation.embedding = total if generation.embedding is None else generation.embedding + total
        generation.unread += len(rows)
