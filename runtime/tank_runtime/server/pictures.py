"""Fetches and decodes the pictures of requests, within a limit on the memory of all."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import cachetools

from ..errors import RequestError
from ..media.fetching import FETCH_SECONDS, AllowedHosts, fetch
from ..media.picture import Picture
from ..media.reading import about
from .errors import queue_full
from .requests.pictures import PlannedPicture
from .workers.pool import Workers
from .workers.process import Tiles

#: A few kilobytes of PNG may decode to 50 MB, so the limits on bodies do not bound this memory.
_HELD_BYTES = 2 << 30
#: An agent sends all its screenshots again with each turn.
_CACHED_BYTES = 256 << 20
_MOST_FETCHED_BYTES = 128 << 20
_FETCHING_THREADS = 32
#: A request works on this many of its pictures at a time, so that it leaves turns for the others.
_AT_ONCE = 4


class Pictures:
    """What a method returns counts as held until its `stack` closes."""

    def __init__(self, workers: Workers, allowed_hosts: Sequence[str]) -> None:
        self._workers, self._hosts, self._room = workers, AllowedHosts(allowed_hosts), _HELD_BYTES
        # With threads of its own, a slow host cannot hold up the planning of other requests.
        self._threads = ThreadPoolExecutor(_FETCHING_THREADS, "tank-fetch")
        self._decoded: cachetools.LRUCache[tuple[bytes, bytes], Tiles] = cachetools.LRUCache(
            _CACHED_BYTES, getsizeof=lambda tiles: sum(tile.nbytes + 512 for tile in tiles)
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def fetch(self, names: Mapping[str, str], stack: contextlib.AsyncExitStack) -> dict[str, bytes]:
        """Returns the file at each URL. `names` has what errors call them."""
        for url, name in names.items():
            with about(name):
                self._hosts.check(url)
        loop, turns, files = asyncio.get_running_loop(), asyncio.Semaphore(_AT_ONCE), {}

        async def fetch_one(url: str) -> None:
            async with turns:
                with about(names[url]):
                    try:
                        async with asyncio.timeout(FETCH_SECONDS):
                            files[url] = await loop.run_in_executor(self._threads, fetch, url, self._hosts)
                    except TimeoutError:
                        raise RequestError(f"it did not arrive within {FETCH_SECONDS} s.") from None
            if sum(map(len, files.values())) > _MOST_FETCHED_BYTES:
                raise RequestError(
                    f"A request may link to {_MOST_FETCHED_BYTES >> 20} MiB of pictures in all."
                )
            self._hold(len(files[url]), stack)

        await _all_or_first_error(map(fetch_one, names))
        return files

    async def decode(
        self, planned: Sequence[PlannedPicture], owner: bytes, stack: contextlib.AsyncExitStack
    ) -> list[Picture]:
        """Owners share nothing, as the time that a request takes would tell one what another has sent."""
        distinct, turns = {each.digest: each for each in planned}, asyncio.Semaphore(_AT_ONCE)
        self._hold(min(sum(each.decoded_bytes for each in distinct.values()), _HELD_BYTES // 2), stack)
        # All are looked up first, since a long conversation's new pictures would push its old ones out.
        found = {digest: tiles for digest in distinct if (tiles := self._decoded.get((owner, digest)))}

        async def decode_one(picture: PlannedPicture) -> None:
            async with turns:
                with about(picture.name):
                    found[picture.digest] = await self._workers.decode(picture.file, owner)
            with contextlib.suppress(ValueError):  # It is larger than the whole cache.
                self._decoded[owner, picture.digest] = found[picture.digest]

        await _all_or_first_error(decode_one(each) for each in distinct.values() if each.digest not in found)
        return [tile for each in planned for tile in map(Picture, found[each.digest], each.starts)]

    def _hold(self, size: int, stack: contextlib.AsyncExitStack) -> None:
        if size > self._room:
            raise queue_full()
        self._room -= size
        stack.callback(self._release, size)

    def _release(self, size: int) -> None:
        self._room += size


async def _all_or_first_error(work: Iterable[Coroutine[None, None, None]]) -> None:
    try:
        async with asyncio.TaskGroup() as tasks:
            for each in work:
                tasks.create_task(each)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
