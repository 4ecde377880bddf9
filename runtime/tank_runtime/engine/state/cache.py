"""Gives sequences their pages and finds shared prefixes, by the rules of every manager."""

from __future__ import annotations

import bisect
import hashlib
import struct
from array import array
from collections.abc import Collection

from ...bundle.manifest import LanguageModel
from ...bundle.sizing import longest_chunk
from .managers import managers_for
from .pages import PagePool
from .sequence import ENDLESS, Sequence


class StateCache:
    """The host's accounts of a cache on the device. It holds no tensors."""

    def __init__(
        self,
        model: LanguageModel,
        pages: int,
        step_tokens: int,
        prefix_cache: bool = True,
        pinned_parts: Collection[int] = (),
    ) -> None:
        self.pool, self._page_size = PagePool(pages, len(model.part_windows)), model.page_size
        self._prefix_cache = prefix_cache
        chunk = longest_chunk(model, pages, step_tokens)
        self._managers = managers = managers_for(model, chunk, pinned_parts)
        self._releasing = [manager for manager in managers if manager.first_needed_page(ENDLESS)]
        self.can_rewind = all(manager.can_rewind for manager in managers)
        self.max_chunk = min(manager.max_chunk for manager in managers)

    @property
    def longest(self) -> int:
        """The most tokens that a sequence can have, if it is alone."""
        return bisect.bisect_right(range(ENDLESS), self.pool.capacity, key=self.peak_parts) - 1

    def peak_parts(self, length: int) -> int:
        """The most parts that a sequence holds at once on its way to `length` tokens."""
        return sum([len(manager.parts) * manager.peak_pages(length) for manager in self._managers])

    def reset(self, sequence: Sequence) -> None:
        """Prepares a sequence that holds no pages to be computed at its present length."""
        sequence.valid_until = min([manager.valid_until(len(sequence.tokens)) for manager in self._managers])
        sequence.keys.clear()

    def find_prefix(self, sequence: Sequence) -> list[int]:
        """The page list of its longest cached prefix, with 0 for the parts that no later token reads."""
        # The last token is always computed, since its logits are needed.
        count = min(len(sequence.tokens) - 1, sequence.first_wanted) // self._page_size
        if not (self._prefix_cache and count):
            return []
        found = self.pool.find(self._keys(sequence, count))
        cached = [list(map(all, zip(*(found[i] for i in m.parts), strict=True))) for m in self._managers]
        # A window's hit may be lost when another manager shortens it, so they are asked until all agree.
        agreed = None
        while count != agreed:
            agreed = count
            for manager, own in zip(self._managers, cached, strict=True):
                count = manager.longest_hit(own, count)
        parts = self.pool.parts
        prefix = [0] * (count * parts)
        for manager in self._managers:
            first = manager.first_needed_page(count * self._page_size)
            for part in manager.parts:
                prefix[first * parts + part :: parts] = found[part][first:count]
        return prefix

    def parts_to_start(self, sequence: Sequence, prefix: list[int]) -> int:
        """By how much it would lower the pool's `available` to read the rest of its prompt after `prefix`."""
        shared = len(prefix) - prefix.count(0)
        return self.peak_parts(len(sequence.tokens)) - shared + self.pool.count_idle(prefix)

    def start(self, sequence: Sequence, prefix: list[int]) -> None:
        """Gives it what `find_prefix` found, and pages for its first chunk."""
        self.pool.share(prefix)
        sequence.pages = array("i", prefix)
        sequence.capacity = sequence.computed = len(prefix) // self.pool.parts * self._page_size
        self.grow(sequence, min(len(sequence.tokens), sequence.computed + self.max_chunk))

    def room_for(self, sequence: Sequence) -> int:
        """The length that it could have with all the pages that are available."""
        return sequence.capacity + self.pool.available // self.pool.parts * self._page_size

    def grow(self, sequence: Sequence, length: int) -> None:
        """Gives it pages for `length` positions, which `room_for` must allow."""
        if length > sequence.capacity:
            pages = -((sequence.capacity - length) // self._page_size)
            sequence.pages.extend([self.pool.allocate() for _ in range(pages * self.pool.parts)])
            sequence.capacity += pages * self._page_size

    def advance(self, sequence: Sequence, end: int) -> None:
        """Records that the device has been given its first `end` tokens. Only those are ever shared."""
        size, start, sequence.computed = self._page_size, sequence.computed, end
        if end // size > start // size and self._prefix_cache:
            first = start // size
            self.pool.publish(self._keys(sequence, end // size)[first:], sequence.pages, first)
        for manager in self._releasing:
            first, parts = manager.first_needed_page(end), self.pool.parts
            if first and sequence.pages[(first - 1) * parts + manager.parts[0]]:
                # The pool evicts a list from its end, and here the oldest pages are the least useful.
                passed = reversed(range(manager.first_needed_page(start), first))
                self._give_back(sequence, [page * parts + part for page in passed for part in manager.parts])

    def keep_accepted(self, sequence: Sequence) -> None:
        """After a step with proposals, keeps the state of those that were accepted."""
        # A state that cannot rewind was not written for proposals. It computes them in the next step.
        if self.can_rewind:
            self.advance(sequence, len(sequence.tokens) - 1)

    def trim(self, sequence: Sequence) -> None:
        """Frees its pages beyond the computed tokens."""
        pages = -(-sequence.computed // self._page_size)
        self.pool.release(sequence.pages[pages * self.pool.parts :])
        del sequence.pages[pages * self.pool.parts :]
        sequence.capacity = pages * self._page_size

    def release(self, sequence: Sequence) -> None:
        sequence.computed = 0
        self.trim(sequence)

    def _give_back(self, sequence: Sequence, places: list[int]) -> None:
        self.pool.release([sequence.pages[place] for place in places])
        for place in places:
            sequence.pages[place] = 0

    def _keys(self, sequence: Sequence, pages: int) -> list[bytes]:
        """The keys of its first `pages` pages. The hash is strong, since a collision would mix up users."""
        keys, size = sequence.keys, self._page_size
        for page in range(len(keys), pages):
            tokens = array("i", sequence.tokens[page * size : (page + 1) * size]).tobytes()
            if sequence.pictures:
                tokens += sequence.pictures.fingerprint(page * size, (page + 1) * size)
            keys.append(hashlib.sha256(b"page" + (keys[-1] if keys else _root(sequence)) + tokens).digest())
        return keys[:pages]


def _root(sequence: Sequence) -> bytes:
    """A hash of what a sequence's state depends on besides its tokens. No salt can make it a page's key."""
    settings = struct.pack("=2q", sequence.adapter, sequence.valid_until)
    return hashlib.sha256(b"root" + settings + sequence.cache_salt).digest()
