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
    from ...device.batch import Batch
    from ...device.session import PendingStep, Session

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
        # On a GPU each round is queued before the last is read, and the device feeds it that round's tokens.
        feeds, unread = self._session.overlaps and self._state.can_rewind, None
        while drafting:
            if unread and not feeds:
                self._read(*unread)
            batch = self._forward({each: proposed[each] for each in drafting})
            if unread and feeds:
                self._read(*unread)
            for i, each in enumerate(drafting):
                # Proposals leave nothing in a state that cannot rewind, so it reads all of them each time.
                self._shadows[each].guessed = proposed[each].copy() if self._state.can_rewind else ()
                proposed[each].append(~i)
            # The target's own settings and noise make the two agree more often.
            draw = self._session.sample(self._cache, sampling_for(batch, drafting))
            unread = draw, [proposed[each] for each in drafting]
            drafting = [each for each in drafting if len(proposed[each]) < counts[each]]
        if unread:
            self._read(*unread)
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

    def _forward(self, proposed: Mapping[Generation, list[int]]) -> Batch:
        """Starts a step on each one's new tokens. A last guess is `~i` until the draw `i` has been read."""
        rows, pages, outputs, count, first_page = [], [], [], 0, 0
        for each, guesses in proposed.items():
            shadow, length = self._shadows[each], len(each.tokens)
            tokens = self._in_vocabulary(each.tokens[shadow.computed :]) + guesses[len(shadow.guessed) :]
            rows.append(run_rows(tokens, shadow.computed + len(shadow.guessed), first_page, -1, length))
            pages.append(shadow.pages)
            count, first_page = count + len(tokens), first_page + len(shadow.pages)
            outputs.append(count - 1)
            shadow.computed = length
        decode_rows = count if count == len(proposed) and self._state.can_rewind else 0
        batch = batch_of(rows, pages, outputs, decode_rows, count - decode_rows)
        batch.fed = any(guesses and guesses[-1] < 0 for guesses in proposed.values())
        self._session.forward(batch, self._cache)
        return batch

    def _read(self, draw: PendingStep, guesses: Sequence[list[int]]) -> None:
        for own, token in zip(guesses, self._in_vocabulary(draw(0).tokens.tolist()), strict=True):
            own[-1] = token

    def _in_vocabulary(self, tokens: list[int]) -> list[int]:
        return [token if 0 <= token < self._vocab_size else 0 for token in tokens]
