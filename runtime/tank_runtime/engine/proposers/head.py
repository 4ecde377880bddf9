"""Proposes with an EAGLE-3 or MTP head, which goes through each step of the target after it.

Its row at a position has the target's features there, and the token of the next. Its cache has the target's
page ids, so the prefix cache and preemption hold for it too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...device.batch import FIRST_PAGE, POSITION, TOKEN, Batch
from ..generation import Generation
from ..packing import Packed, joined, run_rows, sampling_for
from .base import Proposer

if TYPE_CHECKING:
    from ...device.head import HeadSession


class DraftHead(Proposer):
    def __init__(self, session: HeadSession, pages: int, windows: tuple[int, ...]) -> None:
        """`pages` and `windows` are the target's."""
        self._session, self.streams = session, session.head.taps
        self._cache, self._parts = session.new_cache(pages * len(windows)), len(windows)
        #: The part of a page whose id it goes by.
        self._part = windows.index(0) if 0 in windows else 0
        self.start_over()

    def start_over(self) -> None:
        #: The target's step that it has yet to read, and the row of each sequence's last features there.
        self._unread: Batch | None = None
        self._last: dict[Generation, int] = {}

    def windows(self, windows: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(0 if part == self._part else window for part, window in enumerate(windows))

    def offer(self, generation: Generation, most: int) -> Sequence[int]:
        return range(most if generation in self._last else 0)

    def observe(self, step: Packed) -> None:
        batch, self._last = self._own(step.batch), {}
        spans = [(each, int(batch.rows[row, POSITION]), row, 1) for row, each in enumerate(step.singles)]
        spans += [
            (each, start, row, known + len(proposals)) for each, start, row, known, proposals in step.runs
        ]
        for each, start, row, count in spans:
            # What rejected rows write is written again before anything reads it.
            following = each.tokens[start + 1 : start + 1 + count]
            batch.rows[row : row + len(following), TOKEN] = following
            if following and start + 1 + len(following) == len(each.tokens):
                self._last[each] = row + len(following) - 1
        self._unread = batch

    def propose(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        first, self._unread, drafting = self._unread, None, list(counts)
        if first is None:
            return {}
        first.outputs = np.array([self._last[each] for each in drafting] or [0], np.int32)
        batches = [first, *(self._round(counts, i) for i in range(1, max(counts.values(), default=0)))]
        samplings = [sampling_for(batch, drafting) for batch in batches] if counts else []
        for sampling in samplings:
            sampling.top_k_seed[:, 3] += 1
            # The target's noise goes by its own ids.
            sampling.temperature_top_p[:, 0] *= "target_ids" not in self._session.head.entry_points
        drawn, self._last = self._session.draft(self._cache, first, batches[1:], samplings).T.tolist(), {}
        return {each: tokens[: counts[each]] for each, tokens in zip(drafting, drawn, strict=False)}

    def _round(self, counts: Mapping[Generation, int], number: int) -> Batch:
        rows, first_page = [], 0
        for i, (each, count) in enumerate(counts.items()):
            position = len(each.tokens) - 2 + number if number < count else -1
            rows.append(run_rows([~i], position, first_page, -1, position + 1))
            first_page += len(each.pages)
        return self._own(
            joined(rows, [each.pages for each in counts], np.arange(len(rows), dtype=np.int32), len(rows))
        )

    def _own(self, batch: Batch) -> Batch:
        """A copy, for pages of one part."""
        rows = batch.rows.copy()
        rows[:, FIRST_PAGE] //= self._parts
        return dataclasses.replace(batch, rows=rows, pages=batch.pages[self._part :: self._parts])
