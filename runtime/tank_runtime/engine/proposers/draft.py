"""Proposes what a smaller model draws. It has a cache of its own, and reads a sequence only when asked to."""

from __future__ import annotations

import dataclasses
import itertools
from array import array
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..generation import Generation
from ..packing import joined, run_rows, sampling_for
from ..pages import PagePool
from .base import Proposer

if TYPE_CHECKING:
    from ...device.session import Session

#: To read more of a reply than this would cost more than trying again is likely to gain.
_MOST_UNREAD = 128


@dataclasses.dataclass
class _Shadow:
    pages: array[int] = dataclasses.field(default_factory=lambda: array("i"))
    #: How many of the sequence's tokens are in the cache, and the proposals that follow them there.
    computed: int = 0
    guessed: Sequence[int] = ()


class DraftModel(Proposer):
    def __init__(self, session: Session, pages: int, step_tokens: int, vocab_size: int) -> None:
        """`vocab_size` is the target's, whose padding may differ."""
        self._session, self._model, self._cache = session, session.model, session.new_cache(pages)
        self._step_tokens, self._vocab_size = step_tokens, min(vocab_size, session.model.vocab_size)
        self.start_over()

    def start_over(self) -> None:
        self._pool = PagePool(self._cache.pages, len(self._model.part_windows))
        self._shadows: dict[Generation, _Shadow] = {}

    def forget(self, generation: Generation) -> None:
        if shadow := self._shadows.pop(generation, None):
            self._pool.release(shadow.pages)

    def offer(self, generation: Generation, most: int) -> Sequence[int]:
        shadow, length = self._shadows.get(generation) or _Shadow(), len(generation.tokens)
        if length - max(shadow.computed, generation.prompt_length) > _MOST_UNREAD:
            self.forget(generation)
            return ()
        return range(min(most, self._model.max_seq_len - length))

    def propose(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        self.caught_up = False
        proposed: dict[Generation, list[int]] = {
            each: [] for each in counts if self._catch_up(each, counts[each])
        }
        drafting = list(proposed)
        while drafting:
            self._draw({each: proposed[each] for each in drafting})
            drafting = [each for each in drafting if len(proposed[each]) < counts[each]]
        return proposed

    def _catch_up(self, generation: Generation, count: int) -> bool:
        """Gives it pages, and reads all but its last few tokens. False if there is no room."""
        shadow, tokens = self._shadows.setdefault(generation, _Shadow()), generation.tokens
        lacking = self._model.pages_for(len(tokens) + count) * self._pool.parts - len(shadow.pages)
        if lacking > self._pool.available:
            self.forget(generation)
            return False
        shadow.pages.extend([self._pool.allocate() for _ in range(lacking)])
        pairs = zip(shadow.guessed, tokens[shadow.computed : -1], strict=False)
        shadow.computed += len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        shadow.guessed = ()
        while (unread := len(tokens) - shadow.computed) > 8:
            piece = self._readable(tokens[shadow.computed :][: min(unread - 1, self._step_tokens)])
            rows = run_rows(piece, shadow.computed, 0, -1, len(tokens))
            self._session.forward(joined([rows], [shadow.pages], np.zeros(1, np.int32), 0), self._cache)
            shadow.computed, self.caught_up = shadow.computed + len(piece), True
        return True

    def _draw(self, proposed: Mapping[Generation, list[int]]) -> None:
        """Adds a token to each, with the target's own settings and noise, so that they agree more often."""
        rows, pages, ends, first_page = [], [], [0], 0
        for each, guesses in proposed.items():
            shadow, length = self._shadows[each], len(each.tokens)
            tokens = self._readable([*each.tokens[shadow.computed :], *guesses[len(shadow.guessed) :]])
            rows.append(run_rows(tokens, shadow.computed + len(shadow.guessed), first_page, -1, length))
            pages.append(shadow.pages)
            ends.append(ends[-1] + len(tokens))
            first_page += len(shadow.pages)
            # Proposals leave nothing in a recurrent state, so it reads all of them each time.
            shadow.computed, shadow.guessed = length, () if self._model.recurrent else guesses.copy()
        singles = ends[-1] + (ends[-1] > len(proposed))
        if self._model.recurrent or (singles > ends[-1] and not self._session.is_current):
            singles = 0
        batch = joined(rows, pages, np.array(ends[1:], np.int32) - 1, singles)
        self._session.forward(batch, self._cache)
        drawn = self._session.sample(self._cache, sampling_for(batch, list(proposed)))(0).tokens
        for guesses, token in zip(proposed.values(), self._readable(drawn.tolist()), strict=True):
            guesses.append(token)

    def _readable(self, tokens: list[int]) -> list[int]:
        return [token if 0 <= token < self._vocab_size else 0 for token in tokens]
