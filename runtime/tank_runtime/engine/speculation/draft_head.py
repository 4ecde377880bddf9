"""Proposes with an EAGLE-3 or MTP draft head, which goes through each step of the target after it.

Its row at a position has the target's features there, and the token of the next. Its cache has the target's
page ids, so the prefix cache, its salts and preemption hold for it too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...device.batch import FIRST_PAGE, POSITION, TOKEN, Acceptance, Batch, proposal_slot
from ..generation import Generation
from ..packing import Packed, batch_of, run_rows, sampling_for
from .proposer import Ahead, Proposer, slots_by_round

if TYPE_CHECKING:
    from ...device.draft_head import DraftHeadSession


class DraftHead(Proposer):
    def __init__(self, session: DraftHeadSession, pages: int, part_windows: tuple[int, ...]) -> None:
        """`pages` and `part_windows` are the target's."""
        self._session, self.streams = session, session.head.taps
        self._cache, self._parts = session.new_cache(pages * len(part_windows)), len(part_windows)
        self.pinned_parts = (part_windows.index(0) if 0 in part_windows else 0,)
        self.reset()

    def reset(self) -> None:
        #: The target's step that the head has yet to read, and each sequence's last accepted row in it.
        self._unread: Batch | None = None
        self._last_rows: dict[Generation, int] = {}

    def offer(self, generation: Generation, most: int) -> Sequence[int]:
        return range(most if generation in self._last_rows or generation.pending_row is not None else 0)

    def observe(self, step: Packed) -> None:
        self._unread, self._last_rows = self._first_round(step), {}
        for each, rows in step.spans():
            last = rows.start + len(each.tokens) - 2 - int(step.batch.rows[rows.start, POSITION])
            if rows.start <= last < rows.stop:
                self._last_rows[each] = last

    def propose(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        first, last_rows = self._unread, [self._last_rows[each] for each in counts]
        self.reset()
        return self._draft(first, last_rows, counts, None)() if first else {}

    def can_follow(self, step: Packed) -> bool:
        return True

    def propose_ahead(
        self, counts: Mapping[Generation, int], unread: Packed, acceptance: Acceptance
    ) -> Ahead:
        first, outputs = self._first_round(unread), unread.batch.outputs[: len(unread.owners)]
        first.rows[outputs, TOKEN], first.fed = ~np.arange(len(outputs)), True
        last_rows = outputs[acceptance.sources].tolist()
        collect = self._draft(first, last_rows, counts, acceptance if counts else None)
        return Ahead(slots_by_round(counts), collect)

    def _first_round(self, step: Packed) -> Batch:
        """The step's rows, each with the token after its own as far as that is known."""
        batch = self._in_own_pages(step.batch)
        # What the other rows write is written again before anything reads it.
        batch.rows[:, TOKEN], batch.fed = 0, False
        for each, rows in step.spans():
            after = batch.rows[rows.start, POSITION] + 1
            following = each.tokens[after : after + rows.stop - rows.start]
            batch.rows[rows.start : rows.start + len(following), TOKEN] = following
        return batch

    def _draft(
        self,
        first: Batch,
        last_rows: list[int],
        counts: Mapping[Generation, int],
        acceptance: Acceptance | None,
    ) -> Callable[[], dict[Generation, list[int]]]:
        first.outputs, drafting = np.array(last_rows or [0], np.int32), list(counts)
        positions = first.rows[first.outputs, POSITION].tolist()
        later = [
            self._round(counts, positions, number) for number in range(1, max(counts.values(), default=0))
        ]
        samplings = [sampling_for(batch, drafting) for batch in (first, *later)] if counts else []
        for sampling in samplings:
            sampling.top_k_seed[:, 3] += 1
            if self._session.has_own_vocabulary:
                # The target's noise goes by its own token ids, so the best that the head can do is be greedy.
                sampling.temperature_top_p[:, 0] = 0
        wait = self._session.draft(self._cache, first, later, samplings, acceptance)
        return lambda: {
            each: own[: counts[each]] for each, own in zip(counts, wait() if counts else (), strict=True)
        }

    def _round(self, counts: Mapping[Generation, int], first_positions: list[int], number: int) -> Batch:
        """A row for each generation with the last round's token, or padding if it wants no more."""
        rows, first_page = [], 0
        for i, (each, count) in enumerate(counts.items()):
            position = first_positions[i] + number if number < count else -1
            rows.append(run_rows([~proposal_slot(number - 1, i)], position, first_page, -1, position + 1))
            first_page += len(each.pages)
        pages = [each.pages for each in counts]
        return self._in_own_pages(batch_of(rows, pages, range(len(rows)), len(rows)))

    def _in_own_pages(self, batch: Batch) -> Batch:
        """A copy for the head's cache, whose pages have one part."""
        rows = batch.rows.copy()
        rows[:, FIRST_PAGE] //= self._parts
        return dataclasses.replace(batch, rows=rows, pages=batch.pages[self.pinned_parts[0] :: self._parts])
