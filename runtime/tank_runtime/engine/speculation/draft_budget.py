"""Chooses how many proposals pay, from how often they were accepted and how long steps took."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

S = TypeVar("S")
#: Until it is measured, a step is taken to cost as much as its rows and this many more.
_FIXED_ROWS = 16
#: Measurements last this many steps, so that what did not pay is tried again.
_MEMORY = 256
#: The share of time that may go to proposals that do not pay, and the most that is saved up, in steps.
_ALLOWANCE, _MOST_SAVED = 0.01, 4
#: A choice has to promise this much, since the measurements are rough.
_LEAST_GAIN = 1.05


class StepTiming(NamedTuple):
    """A step that had no prompt in it."""

    sequences: int
    rows: int
    new_tokens: int
    #: The most proposals that one sequence had.
    rounds: int
    proposing_seconds: float
    checking_seconds: float
    #: Whether the proposer first had to read tokens that it had missed.
    caught_up: bool


class _SecondsBySize:
    def __init__(self) -> None:
        #: For each size, its seconds and the number of the step that last measured them.
        self.known: dict[int, tuple[float, int]] = {}
        self._seen: set[int] = set()

    def add(self, size: int, seconds: float, now: int) -> None:
        # The first step of a size records its commands, and a slow step is more likely noise than a fast one.
        if size in self._seen:
            old = self.known.get(size, (seconds, now))[0]
            self.known[size] = old + (0.5 if seconds < old else 0.1) * (min(seconds, 2 * old) - old), now
        self._seen.add(size)

    def expire(self, now: int) -> None:
        self.known = {size: entry for size, entry in self.known.items() if now - entry[1] < _MEMORY}

    def estimate(self, size: int) -> float:
        """Scales the nearest size that is known. Returns 0 if there is none."""
        if size in self.known or not self.known:
            return self.known.get(size, (0.0, 0))[0]
        near = min(self.known, key=lambda other: abs(other - size))
        return self.known[near][0] * (size + _FIXED_ROWS) / (near + _FIXED_ROWS)


class DraftBudget(Generic[S]):
    def __init__(self, prior: Callable[[int], float], is_free: bool = False) -> None:
        """A proposer that `is_free` costs only the rows that `choose` counts, so it never has to save up."""
        self._prior, self._is_free = prior, is_free
        #: For each grade, the proposals that were accepted and those that were tried. Old ones count less.
        self._tally: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        #: A step of the model is timed by its rows, and a round of the proposer by its sequences.
        self._steps, self._rounds = _SecondsBySize(), _SecondsBySize()
        #: The seconds gained over plain steps. While that is negative, proposals do not start again.
        self._saved, self._now = 0.0, 0
        #: How far below 0 that may go once proposals have started: the cost of starting, and a few steps.
        self._credit = 0.0

    def can_pay(self, rows: int) -> bool:
        """Whether any proposal could pay, in a step that has so many rows without them."""
        steps, solvent = self._steps, self._is_free or self._saved + self._credit >= 0
        return solvent and rows in steps.known and steps.estimate(2 * rows) < 1.6 * steps.estimate(rows)

    def choose(self, offers: Mapping[S, Sequence[int]], rows: int) -> dict[S, int]:
        """Returns the counts that promise the most tokens a second. The likeliest proposals go first."""
        chance = {grade: self._chance(grade) for grade in {*itertools.chain(*offers.values())}}
        ranked = [
            (value, depth, sequence)
            for sequence, grades in offers.items()
            for depth, value in enumerate(
                itertools.accumulate(map(chance.__getitem__, grades), operator.mul), 1
            )
        ]
        ranked.sort(key=lambda entry: -entry[0])
        round_seconds, tokens, deepest = self._rounds.estimate(rows), float(rows), 0
        best, taken = _LEAST_GAIN * rows / self._steps.estimate(rows), 0
        for count, (value, depth, _) in enumerate(ranked, 1):
            tokens, deepest = tokens + value, max(deepest, depth)
            if count < 16 or count % 8 == 0 or count == len(ranked):
                rate = tokens / (self._steps.estimate(rows + count) + deepest * round_seconds)
                best, taken = max((best, taken), (rate, count))
        return {sequence: depth for _, depth, sequence in ranked[:taken]}

    def record_acceptance(self, grades: Sequence[int], accepted: int) -> None:
        for place, grade in enumerate(grades[: accepted + 1]):
            self._tally[grade][0] += place < accepted
            self._tally[grade][1] += 1

    def record_step(self, step: StepTiming) -> None:
        self._now += 1
        self._steps.add(step.rows, step.checking_seconds, self._now)
        if step.rounds and not step.caught_up:
            self._rounds.add(step.sequences, step.proposing_seconds / step.rounds, self._now)
        plain, spent = self._steps.estimate(step.sequences), step.proposing_seconds + step.checking_seconds
        gained = plain * step.new_tokens / step.sequences - spent if step.rounds else 0
        self._saved = min(self._saved + _ALLOWANCE * spent + gained, _MOST_SAVED * plain)
        if not step.rounds:
            self._credit = 0.0
        elif step.caught_up:
            self._credit = _MOST_SAVED * plain + max(-self._saved, 0)
        elif not self._credit:
            self._credit = _MOST_SAVED * plain
        if self._now % 32 == 0:
            self._steps.expire(self._now)
            self._rounds.expire(self._now)
            for counts in self._tally.values():
                counts[:] = [0.85 * count for count in counts]

    def _chance(self, grade: int) -> float:
        accepted, tried = self._tally[grade]
        return (accepted + 3 * self._prior(grade)) / (tried + 3)
