"""What speculation asks of a proposer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ...device.batch import Acceptance
from ..generation import Generation
from ..packing import Packed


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
    #: Whether it has `propose_ahead`.
    runs_ahead = False

    def offer(self, generation: Generation, most: int) -> Sequence[int]:
        """Returns a grade for each token that it could propose now. Acceptance is measured by grade."""
        return range(most)

    def prior(self, grade: int) -> float:
        """The share of such proposals that it expects to be accepted, if those before them are."""
        return 0.7

    def propose(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        """Returns up to so many tokens for each generation, which has the pages for them."""
        raise NotImplementedError

    def propose_ahead(
        self, counts: Mapping[Generation, int], unread: Packed, acceptance: Acceptance
    ) -> Callable[[], dict[Generation, list[int]]]:
        """Proposes on the device, from a step that the host has not read. The result waits for the tokens.

        It puts exactly so many tokens for each generation into their `proposal_slot`s. `acceptance` has
        a source for each generation.
        """
        raise NotImplementedError

    def observe(self, step: Packed) -> None:
        """Is called once a step's generations have their new tokens, unless `propose_ahead` had that step."""

    def forget(self, generation: Generation) -> None:
        """Frees what it holds for a generation that has ended."""

    def reset(self) -> None:
        """Forgets all generations."""
