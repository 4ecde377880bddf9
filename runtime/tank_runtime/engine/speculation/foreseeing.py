"""A proposer on the host that knows a long continuation, and so need not wait for the last step.

The next step takes the continuation with it. The device skips as much of it as the last step has accepted.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...device.batch import MOST_DRAFT_TOKENS, ROUND_SLOTS, Acceptance, proposal_slot
from ..generation import Generation
from ..packing import Packed
from .proposer import Ahead, Proposer

#: This covers the most that can be accepted, and as many proposals after that.
_LENGTH = 2 * MOST_DRAFT_TOKENS


class Foreseeing(Proposer):
    is_free = True

    def continuation(self, generation: Generation, count: int) -> list[int]:
        """The next `count` tokens, as of the latest `offer`."""
        raise NotImplementedError

    def is_sure(self, generation: Generation) -> bool:
        """Whether the continuation should hold for another step. If not, a new one is worth the wait."""
        raise NotImplementedError

    def propose(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        return {each: self.continuation(each, count) for each, count in counts.items()}

    def can_follow(self, step: Packed) -> bool:
        if step.decodes or len(step.runs) * _LENGTH > ROUND_SLOTS:
            return False
        return all(
            run.proposals
            and self.is_sure(run.generation)
            and run.proposals == self.continuation(run.generation, len(run.proposals))
            for run in step.runs
        )

    def propose_ahead(
        self, counts: Mapping[Generation, int], unread: Packed, acceptance: Acceptance
    ) -> Ahead:
        # The unread step gives at least the first token.
        expected = {each: self.continuation(each, 1 + _LENGTH)[1:] for each in counts}
        lengths = {each: len(each.tokens) + 1 for each in counts}

        def collect() -> dict[Generation, list[int]]:
            accepted = {each: max(0, len(each.tokens) - lengths[each]) for each in counts}
            return {each: expected[each][accepted[each] :][:count] for each, count in counts.items()}

        slots = {
            each: [proposal_slot(0, i * _LENGTH + j) for j in range(count)]
            for i, (each, count) in enumerate(counts.items())
        }
        return Ahead(slots, collect, np.array([*expected.values()], np.int32).ravel() if counts else None)
