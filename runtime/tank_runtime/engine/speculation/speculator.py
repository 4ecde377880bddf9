"""Proposes and accepts. A proposal is accepted exactly when the model draws it, so the text is the same."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from ..generation import Generation
from ..packing import Packed
from ..sampling import Draw
from ..scheduler import Schedule, Scheduler
from .draft_budget import DraftBudget, StepTiming
from .interface import Append, AwaitMask, Counts, Speculation
from .proposer import Proposer

#: The default, and the limit, of the proposals for one sequence in a step.
DRAFT_TOKENS, MOST_DRAFT_TOKENS = 7, 15


class Speculator(Speculation):
    counts: Counts

    def __init__(self, proposer: Proposer, draft_tokens: int | None = None) -> None:
        self.proposer, self.draft_tokens, self.counts = proposer, draft_tokens or DRAFT_TOKENS, Counts()
        self.streams, self.pinned_parts = proposer.streams, proposer.pinned_parts
        #: If this is set to None, as tests and benchmarks do, every offer is taken.
        self.draft_budget: DraftBudget[Generation] | None = DraftBudget(proposer.prior)
        self.allows_queueing = False
        self._offers: dict[Generation, Sequence[int]] = {}
        self._reserved: dict[Generation, int] = {}
        self._checking_since = self._proposing_seconds = 0.0

    def propose(
        self, scheduler: Scheduler[Generation], schedule: Schedule[Generation], ahead: bool
    ) -> Mapping[Generation, Sequence[int]]:
        if ahead:
            return {}
        start, budget = time.perf_counter(), self.draft_budget
        # A chunk that ends its sequence draws a token too, as when a recurrent state catches up.
        ready = [each for each, count in schedule.chunks if each.computed + count == len(each.tokens)]
        ready, self._offers = schedule.decodes + ready, {}
        if not budget or budget.can_pay(max(len(ready), 1)):
            for each in ready:
                if each.logprobs and (grades := self.proposer.offer(each, self.draft_tokens)):
                    self._offers[each] = grades
        counts = {each: len(grades) for each, grades in self._offers.items()}
        if budget and counts:
            counts = budget.choose(self._offers, len(ready))
        self._reserved = {each: room for each, n in counts.items() if (room := scheduler.reserve(each, n))}
        proposed = self.proposer.propose(self._reserved)
        self._checking_since = time.perf_counter()
        self._proposing_seconds = self._checking_since - start
        return proposed

    def accept(
        self,
        scheduler: Scheduler[Generation],
        step: Packed,
        draw: Draw,
        drew: list[Generation],
        append: Append,
        await_mask: AwaitMask,
    ) -> None:
        if self._reserved:
            _append_accepted(step, draw, append, await_mask)
        self.proposer.observe(step)
        self._measure(step, drew)
        for generation in self._reserved:
            if generation.pages:
                scheduler.state.settle(generation)
        self._reserved = {}

    def forget(self, generation: Generation) -> None:
        self.proposer.forget(generation)

    def reset(self) -> None:
        self._reserved = {}
        self.proposer.reset()

    def _measure(self, step: Packed, drew: list[Generation]) -> None:
        budget, gained, rounds = self.draft_budget, 0, 0
        for run in step.runs:
            if run.proposals:
                new = run.generation.tokens[run.end :]
                pairs = enumerate(zip(new, run.proposals, strict=False))
                right = next((i for i, (token, guess) in pairs if token != guess), len(run.proposals))
                if budget and not run.generation.finish_reason:
                    budget.record_acceptance(self._offers[run.generation][: len(run.proposals)], right)
                gained, rounds = gained + max(len(new) - 1, 0), max(rounds, len(run.proposals))
                self.counts.proposed += len(run.proposals)
        self.counts.accepted += gained
        self.counts.draws += sum(len(each.logprobs) > 1 for each in drew)
        if budget and drew:
            now = time.perf_counter()
            if all(run.proposals or run.known <= self.draft_tokens + 1 for run in step.runs):
                sizes = len(drew), len(step.batch.rows), len(drew) + gained, rounds
                seconds = self._proposing_seconds, now - self._checking_since
                budget.record_step(StepTiming(*sizes, *seconds, self.proposer.caught_up))
            self._checking_since, self._proposing_seconds = now, 0.0
            self.allows_queueing = not (self.streams or budget.can_pay(len(drew)))


def _append_accepted(step: Packed, draw: Draw, append: Append, await_mask: AwaitMask) -> None:
    """While a generation's last token is the one that was proposed, the next row's draw is its next token."""
    runs = {run.generation: run for run in step.runs if run.proposals}
    rows = {
        row: each for row, each in step.drawing.items() if each in runs and len(each.tokens) > runs[each].end
    }
    while rows:
        again = {}
        for row, generation in rows.items():
            run, tokens = runs[generation], generation.tokens
            for proposal in run.proposals[len(tokens) - 1 - run.end :]:
                if generation.finish_reason or tokens[-1] != proposal:
                    break
                row += 1
                if generation.logits_processors:
                    # That row was drawn with the penalties and the mask of an earlier token.
                    if await_mask(generation):
                        again[row] = generation
                    break
                append(generation, draw, row)
        if rows := again:
            draw = draw.repeat(rows)
            for row, generation in rows.items():
                append(generation, draw, row)
