"""What the engine asks of a proposer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..generation import Generation
from ..packing import Packed


class Proposer:
    """A wrong proposal costs time and changes nothing else."""

    #: The layers whose input it reads after each step. Then no step is queued ahead.
    streams: tuple[int, ...] = ()
    #: Whether its last proposals took longer than most, as it first had to read what it had missed.
    caught_up = False

    def offer(self, generation: Generation, most: int) -> Sequence[int]:
        """A grade for each token that it could propose now. Acceptance is measured for each grade."""
        return range(most)

    def prior(self, grade: int) -> float:
        """The share of such proposals that it expects to be accepted, if those before them are."""
        return 0.7

    def propose(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        """Up to so many tokens for each. They have pages for them. It is called before every step."""
        raise NotImplementedError

    def observe(self, step: Packed) -> None:
        """After a step, whose generations have their new tokens."""

    def forget(self, generation: Generation) -> None:
        """It has ended."""

    def start_over(self) -> None:
        """A step broke off, and all have ended."""

    def windows(self, windows: tuple[int, ...]) -> tuple[int, ...]:
        """Of the parts of a page: a 0 keeps one from being given back."""
        return windows
