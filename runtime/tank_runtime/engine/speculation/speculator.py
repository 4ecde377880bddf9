"""Proposes and accepts. A proposal is accepted exactly when the model draws it, so the text is the same."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ...device.batch import EXTENT, POSITION, ROUND_SLOTS, Acceptance
from ..generation import Generation
from ..packing import Packed, pack
from ..sampling import Draw
from ..scheduler import Schedule, Scheduler
from .draft_budget import DraftBudget, StepTiming
from .interface import Append, AwaitMask, Counts, Speculation
from .proposer import Proposer

#: The default for the most proposals for one sequence in a step.
DRAFT_TOKENS = 7


@dataclass
class _Drafts:
    """The proposals of one step."""

    #: The grades of what each generation was offered, and how many of those tokens were given room.
    offers: dict[Generation, Sequence[int]] = field(default_factory=dict)
    counts: dict[Generation, int] = field(default_factory=dict)
    #: If they are made on the device, this waits for them.
    collect: Callable[[], dict[Generation, list[int]]] = dict


class Speculator(Speculation):
    counts: Counts

    def __init__(self, proposer: Proposer, draft_tokens: int | None = None, can_accept: bool = True) -> None:
        """`can_accept` says that the device can, which a bundle of an earlier release does not offer."""
        self.can_accept = can_accept
        self.proposer, self.draft_tokens, self.counts = proposer, draft_tokens or DRAFT_TOKENS, Counts()
        self.streams, self.pinned_parts = proposer.streams, proposer.pinned_parts
        #: If this is set to None, as tests and benchmarks do, every offer is taken.
        self.draft_budget: DraftBudget[Generation] | None = DraftBudget(proposer.prior, proposer.is_free)
        #: Whether no proposal is likely to pay in the next step.
        self._resting = False
        #: Whether the step that is queued next gets proposals.
        self._follows = False
        self._checking_since = self._proposing_seconds = 0.0
        self.reset()

    def reset(self) -> None:
        self._current = _Drafts()
        self._queued: _Drafts | None = None
        self.proposer.reset()

    def forget(self, generation: Generation) -> None:
        self.proposer.forget(generation)

    def pack(
        self, scheduler: Scheduler[Generation], schedule: Schedule[Generation], unread: Packed | None
    ) -> Packed:
        if unread is None:
            self._checking_since = time.perf_counter()
            self._current, self._queued = self._reserve(scheduler, schedule, ahead=False), None
            proposed = self.proposer.propose(self._current.counts)
            self._start_checking()
            return pack(schedule, proposed)
        if not self._follows:
            return pack(schedule, {})
        self._queued = drafts = self._reserve(scheduler, schedule, ahead=True)
        checked = _proposals_by_output(unread)
        acceptance = Acceptance(checked, np.array([each.pending_row for each in drafts.counts], np.int32))
        slots, drafts.collect, expected = self.proposer.propose_ahead(drafts.counts, unread, acceptance)
        step = pack(schedule, {each: [~slot for slot in own] for each, own in slots.items()})
        if self._current.counts:
            step.batch.acceptance = Acceptance(checked, _sources(step), expected)
        return step

    def allows_queueing(self, scheduler: Scheduler[Generation], step: Packed) -> bool:
        self._follows = self.can_accept and self.proposer.can_follow(step)
        if not self._follows:
            return self._resting and not self._current.counts
        # Penalties and masks change with each accepted token, and a recurrent state has to catch up on them.
        plain = not any(each.logits_processors for each in step.drawing.values())
        return plain and scheduler.state.can_rewind and len(step.batch.outputs) <= ROUND_SLOTS

    def resume(self, step: Packed) -> None:
        self._current, self._queued = self._queued or _Drafts(), None
        if step.batch.acceptance:
            _move_past_accepted(step)
        if self._current.counts:
            proposed = self._current.collect()
            step.runs = [run._replace(proposals=proposed.get(run.generation, ())) for run in step.runs]
            self._start_checking()

    def accept(
        self,
        scheduler: Scheduler[Generation],
        step: Packed,
        draw: Draw,
        drew: list[Generation],
        append: Append,
        await_mask: AwaitMask,
    ) -> None:
        if self._current.counts:
            _append_accepted(step, draw, append, await_mask)
            for generation in drew:
                if generation.pages and generation in self._current.counts:
                    scheduler.state.keep_accepted(generation)
                    if not self._queued:  # A queued step may write to the pages beyond.
                        scheduler.state.trim(generation)
        if not self._queued:
            self.proposer.observe(step)
        self._measure(step, drew)

    def _reserve(
        self, scheduler: Scheduler[Generation], schedule: Schedule[Generation], ahead: bool
    ) -> _Drafts:
        """Takes the offers that pay, as far as the step has room for them."""
        # A chunk that ends its sequence draws a token too, as when a recurrent state catches up.
        ready = [each for each, count in schedule.chunks if each.computed + count == len(each.tokens)]
        ready, budget, offers = schedule.decodes + ready, self.draft_budget, {}
        if not budget or budget.can_pay(max(len(ready), 1)):
            for each in ready[:ROUND_SLOTS]:
                has_drawn = each.pending_row is not None if ahead else each.logprobs
                if has_drawn and (grades := self.proposer.offer(each, self.draft_tokens)):
                    offers[each] = grades
        wanted: Mapping[Generation, int] = {each: len(grades) for each, grades in offers.items()}
        if budget and offers:
            wanted = budget.choose(offers, len(ready))
        counts = {each: room for each, count in wanted.items() if (room := scheduler.reserve(each, count))}
        return _Drafts(offers, counts)

    def _start_checking(self) -> None:
        """Counts the time until now as that of proposing."""
        now = time.perf_counter()
        self._proposing_seconds, self._checking_since = now - self._checking_since, now

    def _measure(self, step: Packed, drew: list[Generation]) -> None:
        budget, gained, rounds = self.draft_budget, 0, 0
        for run in step.runs:
            if run.proposals and (new := run.generation.tokens[run.end :]):
                pairs = enumerate(zip(new, run.proposals, strict=False))
                right = next((i for i, (token, guess) in pairs if token != guess), len(run.proposals))
                if budget and not run.generation.finish_reason:
                    grades = self._current.offers[run.generation]
                    budget.record_acceptance(grades[: len(run.proposals)], right)
                gained, rounds = gained + len(new) - 1, max(rounds, len(run.proposals))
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
            self._resting = not (self.streams or budget.can_pay(len(drew)))


def _proposals_by_output(step: Packed) -> NDArray[np.int32]:
    proposals = np.full(len(step.batch.outputs), -1, np.int32)
    for run in step.runs:
        if (first := run.generation.pending_row) is not None:
            proposals[first : first + len(run.proposals)] = run.proposals
    return proposals


def _sources(step: Packed) -> NDArray[np.int32]:
    """For each row, its sequence's first output in the unread step, if that step checks proposals for it."""
    sources = np.full(len(step.batch.rows), -1, np.int32)
    for generation, rows in step.spans():
        if generation.pending_proposals and generation.pending_row is not None:
            sources[rows] = generation.pending_row
    return sources


def _move_past_accepted(step: Packed) -> None:
    """Repeats on the host what `accept` did to the step's positions on the device."""
    table = step.batch.rows
    for generation, rows in step.spans():
        if generation.pages:
            accepted = generation.computed - table[rows.start, POSITION]
            table[rows, POSITION] += accepted
            table[rows, EXTENT] += accepted
    step.runs = [run._replace(start=int(table[run.row, POSITION])) for run in step.runs]
    step.sampling.top_k_seed[:, 3] = table[step.batch.outputs, POSITION] + 1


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
