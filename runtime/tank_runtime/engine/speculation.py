"""Several tokens a step. A proposal is accepted exactly when the model draws it, so the text is the same."""

from __future__ import annotations

import time
from collections.abc import Sequence

from .generation import Generation
from .pace import Pace
from .packing import Packed
from .proposers.base import Proposer
from .scheduler import Schedule, Scheduler

#: The default, and the limit, of the proposals for one sequence in a step.
DRAFT_TOKENS, MOST_DRAFT_TOKENS = 7, 15


class Speculation:
    def __init__(self, proposer: Proposer, draft_tokens: int | None = None) -> None:
        self.proposer, self.most = proposer, draft_tokens or DRAFT_TOKENS
        #: Without one, every offer is taken. That is for tests and timing.
        self.pace: Pace[Generation] | None = Pace(proposer.prior)
        #: Whether the next step may have proposals.
        self.active = True
        #: Counts of proposed and accepted tokens, and of the times that a sequence drew after its first.
        self.proposed = self.accepted = self.draws = 0
        self._offers: dict[Generation, Sequence[int]] = {}
        self._started = self._proposing = 0.0

    @property
    def tokens_a_step(self) -> float:
        """For one sequence."""
        return 1 + self.accepted / max(self.draws, 1)

    def propose(
        self, scheduler: Scheduler[Generation], schedule: Schedule[Generation]
    ) -> dict[Generation, list[int]]:
        """Reserves their rows and pages."""
        start, (decode_rows, chunks) = time.perf_counter(), schedule
        # A recurrent state catches up on accepted tokens in the next step.
        ready = decode_rows + [each for each, count in chunks if each.computed + count == len(each.tokens)]
        rows, offers = len(ready), {}
        if not self.pace or self.pace.can_pay(max(rows, 1)):
            offers = {each: self.proposer.offer(each, self.most) for each in ready if each.logprobs}
        self._offers = offers = {each: grades for each, grades in offers.items() if grades}
        counts = (
            self.pace.choose(offers, rows) if self.pace and offers else {e: len(g) for e, g in offers.items()}
        )
        counts = {each: room for each, count in counts.items() if (room := scheduler.reserve(each, count))}
        proposed = self.proposer.propose(counts)
        self._started = time.perf_counter()
        self._proposing = self._started - start
        return proposed

    def observe(self, step: Packed, drew: list[Generation]) -> None:
        self.proposer.observe(step)
        accepted = rounds = 0
        for each, start, _, known, proposals in step.runs:
            if proposals:
                new = each.tokens[start + known :]
                count = next(
                    (i for i, pair in enumerate(zip(new, proposals, strict=False)) if pair[0] != pair[1]),
                    len(proposals),
                )
                if self.pace and not each.finish_reason:
                    self.pace.tally(self._offers[each][: len(proposals)], count)
                accepted, rounds = accepted + max(len(new) - 1, 0), max(rounds, len(proposals))
                self.proposed += len(proposals)
        self.accepted += accepted
        self.draws += sum(len(each.logprobs) > 1 for each in drew)
        if self.pace and drew:
            now = time.perf_counter()
            if all(run.proposals or run.known <= self.most + 1 for run in step.runs):
                sizes = len(drew), len(step.batch.rows), len(drew) + accepted, rounds
                self.pace.time(*sizes, self._proposing, now - self._started, self.proposer.caught_up)
            self._started, self._proposing = now, 0.0
            self.active = bool(self.proposer.streams) or self.pace.can_pay(len(drew))
