"""Who holds which page of the cache, and which pages can be found again by their content."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Reversible, Sequence


class PagePool:
    """Hands out the parts of pages, and counts the references to each.

    Most models' pages have one part, whose id then stands for that page in each tensor of the cache. Page 0
    takes the writes of padding and is never handed out. A full part can be published under a key. It then
    outlives its holders, until the pool needs it back.
    """

    def __init__(self, pages: int, parts: int = 1) -> None:
        self.parts, self.capacity = parts, (pages - 1) * parts
        self._holders: dict[int, int] = {}
        #: Ids from here up were never used. They go last, so that a CPU touches as little memory as it can.
        self._untouched = parts
        self._free: list[int] = []
        #: Published ids with no holder, the longest idle first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        #: For each part of a page, the published ids by key.
        self._published: list[dict[bytes, int]] = [{} for _ in range(parts)]
        self._key_of: dict[int, tuple[int, bytes]] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.capacity - len(self._holders)

    def allocate(self) -> int:
        """Returns an id for the caller alone. One must be available."""
        if self._free:
            id_ = self._free.pop()
        elif self._untouched < self.capacity + self.parts:
            id_ = self._untouched
            self._untouched += 1
        else:
            id_, _ = self._idle.popitem(last=False)
            part, key = self._key_of.pop(id_)
            del self._published[part][key]
        self._holders[id_] = 1
        return id_

    def release(self, ids: Reversible[int]) -> None:
        """Gives up a page list. Its end is evicted first, since that is of no use without its start."""
        for id_ in filter(None, reversed(ids)):
            self._holders[id_] -= 1
            if self._holders[id_]:
                continue
            del self._holders[id_]
            if id_ in self._key_of:
                self._idle[id_] = None
            else:
                self._free.append(id_)

    def publish(self, keys: Iterable[bytes], ids: Sequence[int], first_page: int) -> None:
        """Offers full pages of the page list `ids` for sharing, unless others have the same content."""
        for page, key in enumerate(keys, first_page):
            for part, published in enumerate(self._published):
                if key not in published:
                    published[key] = id_ = ids[page * self.parts + part]
                    self._key_of[id_] = part, key

    def find(self, keys: Sequence[bytes]) -> list[list[int]]:
        """For each part of a page, the id that is published under each key, or 0."""
        return [[published.get(key, 0) for key in keys] for published in self._published]

    def count_idle(self, ids: Iterable[int]) -> int:
        """By how much sharing `ids` would lower `available`."""
        return sum(id_ in self._idle for id_ in ids)

    def share(self, ids: Iterable[int]) -> None:
        """Holds published parts, in order to read them."""
        for id_ in filter(None, ids):
            self._idle.pop(id_, None)
            self._holders[id_] = self._holders.get(id_, 0) + 1
