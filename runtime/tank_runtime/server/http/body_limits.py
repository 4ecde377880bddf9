"""Reads requests' bodies, within limits on the size and time of each and on the memory of all."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from starlette.requests import ClientDisconnect, Request

from ..errors import ApiError, queue_full

_BODY_SECONDS = 60
#: The bodies in memory may add up to this many of the largest. Beyond that, only small ones are taken.
_HELD_BODIES, _SMALL_BODY_BYTES = 256, 64 << 10
#: With a limit that fits photos they may add up only to this, or to four of the largest if that is more.
_HELD_BYTES = 1 << 30


class BodyLimits:
    def __init__(self, limit: int) -> None:
        self._limit, self._room = limit, min(_HELD_BODIES * limit, max(_HELD_BYTES, 4 * limit))

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """The body counts as held while the block lasts."""
        self._check(int(request.headers.get("content-length", 0)))
        body, size = bytearray(), 0
        try:
            try:
                async with asyncio.timeout(_BODY_SECONDS):
                    async for chunk in request.stream():
                        body += chunk
                        size, self._room = len(body), self._room - len(chunk)
                        self._check(size)
            except (TimeoutError, ClientDisconnect):
                raise ApiError(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
            whole = bytes(body)
            body.clear()
            yield whole
        finally:
            self._room += size

    @contextlib.contextmanager
    def hold(self, size: int) -> Iterator[None]:
        """Counts bytes that a body gained after it was read."""
        self._room -= size
        try:
            if self._room < 0 and size > _SMALL_BODY_BYTES:
                raise queue_full()
            yield
        finally:
            self._room += size

    def _check(self, size: int) -> None:
        if size > self._limit:
            message = f"The body is larger than {self._limit:,} bytes (--max-body-bytes)."
            raise ApiError(413, message, code="body_too_large")
        if self._room < 0 and size > _SMALL_BODY_BYTES:
            raise queue_full()
