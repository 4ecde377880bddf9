"""A semaphore that lets small work go first."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import time
from collections.abc import AsyncIterator

#: Work of this size queues as if it had come a second later. So small work overtakes, but not for ever.
_SIZE_PER_SECOND = 8 << 10


class Limiter:
    """Lets in `width` tasks at a time, the small ones first."""

    def __init__(self, width: int) -> None:
        self._free, self._order = width, itertools.count()
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []

    @contextlib.asynccontextmanager
    async def turn(self, size: int = 0) -> AsyncIterator[None]:
        mine: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (time.monotonic() + size / _SIZE_PER_SECOND, next(self._order), mine))
        try:
            self._let_in()
            await mine
            yield
        finally:
            if not mine.cancelled():
                self._free += 1
            self._let_in()

    def _let_in(self) -> None:
        while self._free and self._waiting:
            if not (turn := heapq.heappop(self._waiting)[-1]).cancelled():
                self._free -= 1
                turn.set_result(None)
