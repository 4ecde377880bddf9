"""The rules of each kind of state. A new kind is a subclass here and a line in `managers_for`.

A page of the cache is made of equal parts, each for some of the layers. A manager answers for its own parts.
"""

from __future__ import annotations

from collections.abc import Collection

from ...bundle.manifest import LanguageModel
from .sequence import ENDLESS


class StateManager:
    """The defaults describe a state that sets no limits."""

    #: Whether a position can be computed a second time, as after a rejected proposal.
    can_rewind = True
    #: A sequence is given pages for at most this many tokens beyond its computed ones.
    max_chunk = ENDLESS

    def __init__(self, page_size: int, parts: list[int]) -> None:
        self.page_size, self.parts = page_size, parts

    def peak_pages(self, length: int) -> int:
        """The most pages that a sequence holds at once on its way to `length` tokens."""
        return -(-length // self.page_size)

    def first_needed_page(self, computed: int) -> int:
        """Once `computed` tokens are done, no later token reads the pages before this one."""
        return 0

    def longest_hit(self, cached: list[bool], limit: int) -> int:
        """The most leading pages, up to `limit`, that a new sequence can skip.

        `cached` says for each page whether the prefix cache holds this manager's parts of it.
        """
        return limit

    def valid_until(self, length: int) -> int:
        """State that is computed for a sequence of `length` tokens is right until it outgrows this length."""
        return ENDLESS


class PagedState(StateManager):
    """Keys and values, or latents, that every later token reads."""

    def __init__(self, page_size: int, parts: list[int], rope_switch: int) -> None:
        super().__init__(page_size, parts)
        self._rope_switch = rope_switch

    def longest_hit(self, cached: list[bool], limit: int) -> int:
        return min(limit, [*cached, False].index(False))

    def valid_until(self, length: int) -> int:
        # LongRoPE rotates every key differently once the sequence is longer than the switch.
        return self._rope_switch if length <= self._rope_switch else ENDLESS


class WindowedState(PagedState):
    """Keys and values of layers that read only the last `window` positions."""

    def __init__(self, page_size: int, parts: list[int], rope_switch: int, window: int, chunk: int) -> None:
        super().__init__(page_size, parts, rope_switch)
        self._window, self.max_chunk = window, chunk

    def peak_pages(self, length: int) -> int:
        return min(super().peak_pages(length), 1 + super().peak_pages(self._window + self.max_chunk))

    def first_needed_page(self, computed: int) -> int:
        return (computed + 1 - self._window) // self.page_size if computed >= self._window else 0

    def longest_hit(self, cached: list[bool], limit: int) -> int:
        while not all(needed := cached[(first := self.first_needed_page(limit * self.page_size)) : limit]):
            limit = first + needed.index(False)
        return limit


class RecurrentState(StateManager):
    """A state of fixed size, which each token updates in place.

    It has no parts of its own. It lies in another tensor under the ids of the pages of keys and values, so
    every full page is a snapshot and is shared with them.
    """

    can_rewind = False


def managers_for(model: LanguageModel, max_chunk: int, pinned_parts: Collection[int]) -> list[StateManager]:
    """`pinned_parts` are kept for as long as their sequence runs, even if their layers have a window."""
    size, parts_by_window = model.page_size, dict[int, list[int]]()
    for part, window in enumerate(model.part_windows):
        parts_by_window.setdefault(0 if part in pinned_parts else window, []).append(part)
    managers: list[StateManager] = []
    for window, parts in sorted(parts_by_window.items()):
        if window:
            managers.append(WindowedState(size, parts, model.rope_switch, window, max_chunk))
        else:
            managers.append(PagedState(size, parts, model.rope_switch))
    if model.recurrent:
        managers.append(RecurrentState(size, []))
    return managers
