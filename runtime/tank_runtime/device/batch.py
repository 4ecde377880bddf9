"""What goes into one step of the model and what comes out, as NumPy arrays."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

#: The columns of `Batch.rows`.
TOKEN, POSITION, FIRST_PAGE, ADAPTER, EXTENT = range(5)
ROW_FIELDS = 5
#: The columns of `PictureRows.places`.
FEATURE, FIRST_AXIS, PLACE_FIELDS = 0, 1, 4
#: How many of the likeliest tokens the entry point `score` gives.
MOST_SCORES = 20
#: The most proposals for one sequence in a step, as the entry point `accept` has it.
MOST_DRAFT_TOKENS = 15
#: The device's list of tokens has so many places for those that a step drew, and again for each draft round.
ROUND_SLOTS = 1 << 14
#: A token and its log-probability. As Python's objects, those of a large reply would take gigabytes.
TOP_LOGPROB = struct.Struct("=if")


def proposal_slot(round_: int, index: int) -> int:
    """Where the device's list of tokens has what a round of drafting proposed for its `index`th sequence."""
    return (1 + round_) * ROUND_SLOTS + index


@dataclass(slots=True)
class Acceptance:
    """How a batch depends on the proposals of the step before, if the host has not read that step yet.

    The batch is written as if all were rejected, and the entry point `accept` corrects it on the device.
    """

    #: For each output of the step before, the token that was proposed in place of its draw, or -1.
    proposals: NDArray[np.int32]
    #: For each row, its sequence's first output in that step, or -1 if nothing was proposed for it.
    sources: NDArray[np.int32]
    #: Tokens that go into the device's list from `proposal_slot(0, 0)` on. A row that names one of them
    #: gets the one that is as much later as proposals were accepted.
    expected: NDArray[np.int32] | None = None

    def of_rows(self, rows: NDArray[np.int32]) -> NDArray[np.int32]:
        """The source of each element of the rows. Padding stays where it is."""
        sources = np.full_like(rows, -1)
        sources[:, POSITION] = sources[:, EXTENT] = np.where(rows[:, POSITION] < 0, -1, self.sources)
        moves = rows[:, TOKEN] == ~self.sources if self.expected is None else rows[:, TOKEN] < 0
        sources[:, TOKEN] = np.where(moves, self.sources, -1)
        return sources


@dataclass(slots=True)
class PictureRows:
    """What a batch needs if some of its rows stand for pictures, or follow one under RoPE on three axes."""

    #: A row for each of the pictures' rows, as words of four bytes. At least one.
    features: NDArray[np.int32]
    #: `[rows, 4]`: one more than the row's index in `features`, or 0 for text. Then how far RoPE's position
    #: is from the row's own on each axis, which holds even if `accept` moves the row.
    places: NDArray[np.int32]


@dataclass(slots=True)
class Batch:
    """A ragged batch: any mix of prompts, pieces of prompts and single new tokens.

    A sequence's rows are adjacent, at consecutive positions. Its earlier positions are in the cache.
    """

    #: `[rows, 5]`: the token, or `~i` for place `i` in the device's list of tokens; its position (-1 marks
    #: padding); where its sequence's page list starts in `pages`; its adapter slot (-1 for none); and the
    #: length of its whole sequence as known so far. Rows beyond that length are proposals.
    rows: NDArray[np.int32]
    #: Every sequence's parts of pages, one list after another.
    pages: NDArray[np.int32]
    #: The rows whose logits are wanted. At least one.
    outputs: NDArray[np.int32]
    #: How many leading rows are each the only one of their sequence. They get the faster decode attention.
    decode_rows: int = 0
    #: How many rows after those are in runs of a few tokens, such as proposals. They may get it too.
    short_run_rows: int = 0
    #: Whether a row has `~i` for its token.
    fed: bool = False
    acceptance: Acceptance | None = None
    #: If the model's pictures are `two_way`, each row's extent is then the end of what it sees.
    pictures: PictureRows | None = None


@dataclass(slots=True)
class Sampling:
    """How to choose a token for each output row."""

    #: `[outputs, 2]`: temperature (0 is greedy) and top-p (1 keeps all).
    temperature_top_p: NDArray[np.float32]
    #: `[outputs, 4]`: top-k (0 keeps all), the seed's low and high 32 bits, and the position.
    top_k_seed: NDArray[np.int32]
    #: `[outputs]`: for min-p, how far a token's logit may be below the best.
    min_p_gap: NDArray[np.float32] | None = None


@dataclass(slots=True)
class Constraints:
    """Changes to the logits before sampling: biases, penalties and a grammar's mask."""

    #: `[outputs, edits]`: token ids, distinct within a row; -1 marks padding. At least one column.
    tokens: NDArray[np.int32]
    #: `[outputs, edits, 2]`: a repetition penalty (divides a positive logit, multiplies a negative one),
    #: and then an amount to add.
    edits: NDArray[np.float32]
    #: `[outputs, ceil(vocab / 32)]`: token `t` is allowed if bit `t % 32` of word `t // 32` is set.
    mask: NDArray[np.int32]


@dataclass(slots=True)
class Scoring:
    """The outputs for which the model's own log-probabilities are wanted."""

    kept: list[int]
    #: How many of the likeliest tokens. None asks for whole logits.
    top: int | None
    #: `[outputs]`: the token to score in place of the chosen one, or -1.
    given: NDArray[np.int32] | None = None


@dataclass(slots=True)
class Sampled:
    tokens: NDArray[np.int32]
    #: These are after constraints and before temperature. One is not finite if its logits were not.
    logprobs: NDArray[np.float32]
    #: The model's own logits for the outputs that `Scoring` kept, in that order.
    logits: NDArray[np.float32] | None = None
    #: In place of them, `[kept, MOST_SCORES]`: the likeliest tokens.
    best: NDArray[np.int32] | None = None
    #: `[kept, 1 + MOST_SCORES]`: the model's own log-probability of the chosen token, and of each of `best`.
    scores: NDArray[np.float32] | None = None

    def score(self, index: int, token: int, top: int) -> tuple[float, bytes]:
        """For a kept output: the log-probability of `token`, and the `top` likeliest as `TOP_LOGPROB`s.

        The first is NaN if any of them is not finite.
        """
        if self.logits is None:
            assert self.best is not None and self.scores is not None
            best = self.best[index, :top].tolist()
            chosen, *scores = self.scores[index, : 1 + top].tolist()
        else:
            with np.errstate(invalid="ignore"):
                logprobs = self.logits[index] - self.logits[index].max()
                logprobs -= np.log(np.exp(logprobs).sum())
            best = np.argpartition(logprobs, -min(top, len(logprobs)))[-top:].tolist() if top else []
            best.sort(key=lambda id_: (-logprobs[id_], id_))
            chosen, scores = float(logprobs[token]), logprobs[best].tolist()
        if not math.isfinite(sum(scores)):
            chosen = math.nan
        return chosen, b"".join(map(TOP_LOGPROB.pack, best, scores))
