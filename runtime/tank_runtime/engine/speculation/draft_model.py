"""Proposes what a smaller model draws. It has a cache of its own, and reads a sequence only when asked to."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from .. import state
from ..generation import Generation
from ..packing import batch_of, run_rows, sampling_for
from .proposer import Proposer

if TYPE_CHECKING:
    from ...device.session import Session

#: To read more of a reply than this would cost more than trying again is likely to gain.
_MOST_UNREAD = 128


class _Shadow(state.Sequence):
    """A generation's place in the draft's cache."""

    #: The proposals that follow its computed tokens in that cache.
    guessed: Sequence[int] = ()


class DraftModel(Proposer):
    def __init__(self, session: Session, pages: int, step_tokens: int, vocab_size: int) -> None:
        """`vocab_size` is the target's, whose padding may differ."""
        self._session, self._cache = session, session.new_cache(pages)
        self._step_tokens, self._vocab_size = step_tokens, min(vocab_size, session.model.vocab_size)
        self.reset()

    def reset(self) -> None:
        # Generations share nothing here, so one cannot learn from its speed what another has sent.
        self._state = state.StateCache(self._session.model, self._cache.pages, self._step_tokens, False)
        self._shadows: dict[Generation, _Shadow] = {}

    def forget(self, generation: Generation) -> None:
        if shadow := self._shadows.pop(generation, None):
            self._state.release(shadow)

    def offer(self, generation: Generation, most: int) -> Sequence[int]:
        shadow, length = self._shadows.get(generation), len(generation.tokens)
        if length - max(shadow.computed if shadow else 0, generation.prompt_length) > _MOST_UNREAD:
            self.forget(generation)
            return ()
        return range(min(most, self._session.model.max_seq_len - length))

    def propose(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        self.caught_up = False
        drafting = [each for each, count in counts.items() if self._catch_up(each, count)]
        proposed: dict[Generation, list[int]] = {each: [] for each in drafting}
        while drafting:
            self._draw({each: proposed[each] for each in drafting})
            drafting = [each for each in drafting if len(proposed[each]) < counts[each]]
        return proposed

    def _catch_up(self, generation: Generation, count: int) -> bool:
        """Gives it pages, and reads all but its last few tokens. Returns False if there is no room."""
        tokens = generation.tokens
        shadow = self._shadows.get(generation) or self._shadows.setdefault(generation, _Shadow(tokens))
        if self._state.room_for(shadow) < len(tokens) + count:
            self.forget(generation)
            return False
        self._state.grow(shadow, len(tokens) + count)
        pairs = zip(shadow.guessed, tokens[shadow.computed : -1], strict=False)
        shadow.computed += len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        shadow.guessed = ()
        while (unread := len(tokens) - shadow.computed) > 8:
            chunk = self._in_vocabulary(tokens[shadow.computed :][: min(unread - 1, self._step_tokens)])
            rows = run_rows(chunk, shadow.computed, 0, -1, len(tokens))
            self._session.forward(batch_of([rows], [shadow.pages], [0]), self._cache)
            shadow.computed, self.caught_up = shadow.computed + len(chunk), True
        return True

    def _draw(self, proposed: Mapping[Generation, list[int]]) -> None:
        """Adds a token to each, with the target's own settings and noise, so that they agree more often."""
        rows, pages, outputs, count, first_page = [], [], [], 0, 0
        for each, guesses in proposed.items():
            shadow, length = self._shadows[each], len(each.tokens)
            tokens = self._in_vocabulary([*each.tokens[shadow.computed :], *guesses[len(shadow.guessed) :]])
            rows.append(run_rows(tokens, shadow.computed + len(shadow.guessed), first_page, -1, length))
            pages.append(shadow.pages)
            count, first_page = count + len(tokens), first_page + len(shadow.pages)
            outputs.append(count - 1)
            # Proposals leave nothing in a state that cannot rewind, so it reads all of them each time.
            shadow.computed, shadow.guessed = length, guesses.copy() if self._state.can_rewind else ()
        decode_rows = count if count == len(proposed) and self._state.can_rewind else 0
        batch = batch_of(rows, pages, outputs, decode_rows, count - decode_rows)
        self._session.forward(batch, self._cache)
        drawn = self._session.sample(self._cache, sampling_for(batch, list(proposed)))(0).tokens
        for guesses, token in zip(proposed.values(), self._in_vocabulary(drawn.tolist()), strict=True):
            guesses.append(token)

    def _in_vocabulary(self, tokens: list[int]) -> list[int]:
        return [token if 0 <= token < self._vocab_size else 0 for token in tokens]
