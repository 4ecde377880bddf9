"""Proposes with an EAGLE-3 or MTP draft head, which goes through each step of the target after it.

Its row at a position has the target's features there, and the token of the next. Its cache has the target's
page ids, so the prefix cache, its salts and preemption hold for it too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...device.batch import FIRST_PAGE, POSITION, TOKEN, Batch
from ..generation import Generation
from ..packing import Packed, batch_of, run_rows, sampling_for
from .proposer import Proposer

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
        return range(most if generation in self._last_rows else 0)

    def observe(self, step: Packed) -> None:
        batch, self._last_rows = self._in_own_pages(step.batch), {}
        spans = [(each, int(batch.rows[row, POSITION]), row, 1) for row, each in enumerate(step.decodes)]
        spans += [(run.generation, run.start, run.row, run.known + len(run.proposals)) for run in step.runs]
        for each, start, row, count in spans:
            # What rejected rows write is written again before anything reads it.
            following = each.tokens[start + 1 : start + 1 + count]
            batch.rows[row : row + len(following), TOKEN] = following
            if following and start + 1 + len(following) == len(each.tokens):
                self._last_rows[each] = row + len(following) - 1
        self._unread = batch

    def propose(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        first, self._unread, drafting = self._unread, None, list(counts)
        if first is None:
            return {}
        first.outputs = np.array([self._last_rows[each] for each in drafting] or [0], np.int32)
        self._last_rows = {}
        later = [self._round(counts, number) for number in range(1, max(counts.values(), default=0))]
        samplings = [sampling_for(batch, drafting) for batch in (first, *later)] if counts else []
        for sampling in samplings:
            sampling.top_k_seed[:, 3] += 1
            if self._session.has_own_vocabulary:
                # The target's noise goes by its own token ids, so the best that the head can do is be greedy.
                sampling.temperature_top_p[:, 0] = 0
        drawn = self._session.draft(self._cache, first, later, samplings).T.tolist()
        return {each: tokens[: counts[each]] for each, tokens in zip(drafting, drawn, strict=False)}

    def _round(self, counts: Mapping[Generation, int], number: int) -> Batch:
        """A row for each generation with the last round's token, or padding if it wants no more."""
        rows, first_page = [], 0
        for i, (each, count) in enumerate(counts.items()):
            position = len(each.tokens) - 2 + number if number < count else -1
            rows.append(run_rows([~i], position, first_page, -1, position + 1))
            first_page += len(each.pages)
        return self._in_own_pages(
            batch_of(rows, [each.pages for each in counts], range(len(rows)), len(rows))
        )

    def _in_own_pages(self, batch: Batch) -> Batch:
        """A copy for the head's cache, whose pages have one part."""
        rows = batch.rows.copy()
        rows[:, FIRST_PAGE] //= self._parts
        return dataclasses.replace(batch, rows=rows, pages=batch.pages[self.pinned_parts[0] :: self._parts])
