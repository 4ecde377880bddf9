"""Who holds which page of the KV cache, and which pages can be found again by their content."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Reversible

#: A hash of a page's tokens and all before them, and the number of a part.
Key = tuple[bytes, int]


class PagePool:
    """The parts of pages, with reference counts. Page 0 takes the writes of padding and is never handed out.

    Most models' pages have one part. An id then stands for that page in each tensor of the cache.
    A full part can be published under a key. It then outlives its holders, until the pool needs it back.
    """

    def __init__(self, pages: int, parts: int = 1) -> None:
        self.parts, self.capacity = parts, (pages - 1) * parts
        self._holders: dict[int, int] = {}
        #: Pages from here up were never used. They go last, so a CPU touches as little memory as it can.
        self._untouched = parts
        self._free: list[int] = []
        #: Published pages with no holder, the longest idle first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.capacity - len(self._holders)

    def allocate(self) -> int:
        """A page for the caller alone. One must be available."""
        if self._free:
            page = self._free.pop()
        elif self._untouched < self.capacity + self.parts:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def release(self, pages: Reversible[int]) -> None:
        """Gives up a sequence's pages. Its end is evicted first, as that is of no use without its start."""
        for page in filter(None, reversed(pages)):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: Key) -> None:
        """Offers a full page for sharing, unless another has the same content."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def find(self, key: bytes) -> list[int]:
        """The published parts of a page, and 0 for each that is not there."""
        return [self._page_of.get((key, part), 0) for part in range(self.parts)]

    def count_idle(self, pages: Iterable[int]) -> int:
        """By how much sharing `pages` would lower `available`."""
        return sum(page in self._idle for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        """Holds published pages, to read them."""
        for page in filter(None, pages):
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
