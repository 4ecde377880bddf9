"""All that the engine knows about speculation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..generation import Generation
from ..packing import Packed, pack
from ..sampling import Draw
from ..scheduler import Schedule, Scheduler

#: Gives a generation the token that was drawn in a row, which may end it.
Append = Callable[[Generation, Draw, int], None]
#: Waits a moment for a generation's next mask, and returns whether it can draw.
AwaitMask = Callable[[Generation], bool]


@dataclass
class Counts:
    proposed: int = 0
    accepted: int = 0
    #: The times that a sequence drew in a step, not counting its first.
    draws: int = 0

    @property
    def accepted_per_step(self) -> float:
        """For one sequence."""
        return self.accepted / max(self.draws, 1)


class Speculation:
    """This base class proposes nothing, and is what an engine without speculation has."""

    counts: Counts | None = None
    #: The layers whose input each forward pass has to keep.
    streams: tuple[int, ...] = ()
    #: The parts of a page that must stay with their sequence, whatever their window.
    pinned_parts: tuple[int, ...] = ()

    def pack(
        self, scheduler: Scheduler[Generation], schedule: Schedule[Generation], unread: Packed | None
    ) -> Packed:
        """Packs a scheduled step, with proposals for which it reserves rows and pages.

        If the step is queued ahead, `unread` is the one before, and `resume` follows that one's commit.
        """
        return pack(schedule, {})

    def allows_queueing(self, scheduler: Scheduler[Generation], step: Packed) -> bool:
        """Whether the next step may be packed before this one's tokens are read."""
        return True

    def resume(self, step: Packed) -> None:
        """Fills in what the host did not know about a step when it was queued ahead."""

    def accept(
        self,
        scheduler: Scheduler[Generation],
        step: Packed,
        draw: Draw,
        drew: list[Generation],
        append: Append,
        await_mask: AwaitMask,
    ) -> None:
        """Appends what the accepted proposals gained. Those that `drew` have had the step's first token."""

    def forget(self, generation: Generation) -> None:
        """Frees what it holds for a generation that has ended."""

    def reset(self) -> None:
        """Forgets all generations."""
