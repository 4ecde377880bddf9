"""One client's connection: uvicorn's, with limits on how long and how much a client can make it hold."""

from __future__ import annotations

import asyncio
import time

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

#: The wait for the next request is longer than clients keep an idle connection, so that they never send on
#: one that is being closed.
IDLE_SECONDS = 75
#: A client must take some of its reply within this time.
_UNREAD_SECONDS = 60
#: Once the server is stopping, it waits on each client for this long in all.
_CLOSING_SECONDS = 5
_HEADER_BYTES = 64 << 10
_MOST_PIPELINED = 32


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        #: When a request or a reply last began or ended, or the client last took some of a reply.
        self.last_active = time.monotonic()
        self._header_bytes = self._unread = 0
        self._grace: float | None = None
        self._cycles: list[RequestResponseCycle] = []

    def connection_lost(self, exc: Exception | None) -> None:
        # uvicorn tells only the newest request, which with pipelining is not the one that runs.
        for cycle in self._cycles:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's line and headers have more than {_HEADER_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._cycles = [cycle for cycle in self._cycles if not cycle.response_complete]
        if len(self._cycles) > _MOST_PIPELINED:
            self.transport.abort()
            raise ValueError("Too many requests are pipelined.")  # This stops the parser.
        super().on_headers_complete()
        self._cycles.append(self.cycle)
        self._header_bytes, self.last_active = 0, time.monotonic()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self.last_active = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self.last_active = time.monotonic()
        super().resume_writing()

    def shutdown(self) -> None:
        self._grace = _CLOSING_SECONDS
        super().shutdown()

    @property
    def waits_for_request(self) -> bool:
        running = next((cycle for cycle in self._cycles if not cycle.response_complete), None)
        return running is None or (running.more_body and not running.response_started)

    def check(self, elapsed: float) -> None:
        """Drops a client that has been waited on for too long. `elapsed` is the time since the last call."""
        now, unread = time.monotonic(), self.transport.get_write_buffer_size()
        if unread < self._unread or (unread and not self._unread):
            self.last_active = now
        self._unread = unread
        if not (unread or self.waits_for_request):
            return
        if self._grace is not None:
            self._grace -= elapsed
        if now - self.last_active > (_UNREAD_SECONDS if unread else IDLE_SECONDS) or (self._grace or 0) < 0:
            self.transport.abort()
