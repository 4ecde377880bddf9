"""What speculation asks of a proposer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...device.batch import Acceptance, proposal_slot
from ..generation import Generation
from ..packing import Packed


class Ahead(NamedTuple):
    """The proposals for a step that is queued before the last is read."""

    #: Where the device's list of tokens has each generation's.
    slots: dict[Generation, list[int]]
    #: Returns the tokens themselves, once the last step has been read.
    collect: Callable[[], dict[Generation, list[int]]]
    #: As `Acceptance.expected`.
    expected: NDArray[np.int32] | None = None


def slots_by_round(counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
    """Where rounds of drafting on the device put their tokens."""
    return {
        each: [proposal_slot(round_, i) for round_ in range(count)]
        for i, (each, count) in enumerate(counts.items())
    }


class Proposer:
    """Guesses the next tokens. A wrong guess costs time and changes nothing else."""

    #: The layers whose input it reads after each step.
    streams: tuple[int, ...] = ()
    #: The parts of a page under whose ids it keeps a cache of its own.
    pinned_parts: tuple[int, ...] = ()
    #: Whether its last proposals took longer than most, because it first had to read what it had missed.
    caught_up = False
    #: Whether proposing takes next to no time, even after a pause.
    is_free = False

    def offer(self, generation: Generation, most: int) -> Sequence[int]:
        """Returns a grade for each token that it could propose now. Acceptance is measured by grade."""
        return range(most)

    def prior(self, grade: int) -> float:
        """The share of such proposals that it expects to be accepted, if those before them are."""
        return 0.7

    def propose(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        """Returns up to so many tokens for each generation, which has the pages for them."""
        raise NotImplementedError

    def can_follow(self, step: Packed) -> bool:
        """Whether `propose_ahead` should give the proposals for the step after this one."""
        return False

    def propose_ahead(
        self, counts: Mapping[Generation, int], unread: Packed, acceptance: Acceptance
    ) -> Ahead:
        """Proposes exactly so many tokens for each generation, after a step that the host has not read.

        `acceptance` has a source for each generation.
        """
        raise NotImplementedError

    def observe(self, step: Packed) -> None:
        """Is called once a step's generations have their new tokens, unless `propose_ahead` had that step."""

    def forget(self, generation: Generation) -> None:
        """Frees what it holds for a generation that has ended."""

    def reset(self) -> None:
        """Forgets all generations."""
