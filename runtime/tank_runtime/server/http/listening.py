"""The socket, and uvicorn on it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from operator import attrgetter
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from ...errors import OptionError
from ..errors import log
from .connections import IDLE_SECONDS, Connection

_BACKLOG = 2048
_MOST_CONNECTIONS = 8192
_CHECK_SECONDS = 0.5
#: A connection has this long to send its request before it can lose its place to a new one.
_PROTECTED_SECONDS = 0.25
_REPEAT_SECONDS = 60
#: The system would otherwise take megabytes, and hide for that long that a client has stopped reading.
_UNSENT_BYTES = 128 << 10


def bind(host: str, port: int) -> socket.socket:
    """Claims the address before a model is loaded. Connections are refused until `serve`."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        # On Windows this option would let two servers have one port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise OptionError(
            f"Cannot listen on {host}:{port}: {error}. Give another --host or --port."
        ) from None
    return listener


def serve(app: ASGIApp, listener: socket.socket, ready: Callable[[str], object]) -> None:
    """Calls `ready` with the URL. After SIGTERM or Ctrl-C, returns once every request has its reply."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_keep_alive=IDLE_SECONDS,
    )
    for logger in (log, logging.getLogger("uvicorn.error")):
        logger.addFilter(_NoRepeats())
    server = _Server(config, listener)
    # uvicorn raises the signal again when it has finished, which by default would kill the process.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    listener.listen(_BACKLOG)
    host, port = listener.getsockname()[:2]
    ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    server.run([])


class _Server(uvicorn.Server):
    """Accepts connections itself, as asyncio would take them until no file descriptor is left."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener, self._most = listener, _most_connections()
        self._connections = cast("set[Connection]", self.server_state.connections)

    async def main_loop(self) -> None:
        self._checking = asyncio.create_task(self._check())
        accepting = asyncio.create_task(self._accept())
        await super().main_loop()
        accepting.cancel()
        await asyncio.wait([accepting])
        self._listener.close()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        while True:
            try:
                # Taking all that wait saves a turn of the loop for each.
                clients = [(await loop.sock_accept(self._listener))[0]]
                with contextlib.suppress(OSError):
                    while len(self._connections) + len(clients) < self._most:
                        clients.append(self._listener.accept()[0])
            except OSError as error:
                log.warning("Cannot accept a connection: %s.", error.strerror)
                await self._make_room()
                continue
            await asyncio.gather(*map(self._connect, clients))
            while len(self._connections) > self._most:
                log.warning("All %d connections are in use. A higher `ulimit -n` allows more.", self._most)
                await self._make_room()

    async def _connect(self, client: socket.socket) -> None:
        def protocol() -> Connection:
            return Connection(self.config, self.server_state, self.lifespan.state)

        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(AttributeError, OSError):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
            await asyncio.get_running_loop().connect_accepted_socket(protocol, client)
        except OSError:
            client.close()

    async def _make_room(self) -> None:
        """Drops the connections that have gone longest without a whole request, or else waits a little."""
        old = time.monotonic() - _PROTECTED_SECONDS
        idle = [each for each in self._connections if each.last_active < old and each.waits_for_request]
        idle = [each for each in idle if not each.transport.get_write_buffer_size()]
        for connection in sorted(idle, key=attrgetter("last_active"))[: 1 + len(self._connections) // 4]:
            connection.transport.abort()
        await asyncio.sleep(0 if idle else 0.02)

    async def _check(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for connection in list(self._connections):
                connection.check(_CHECK_SECONDS)


def _most_connections() -> int:
    """Raises the limit on open files as far as is of use. A quarter is left for workers and files."""
    try:
        import resource
    except ImportError:  # Windows has no such limit.
        return _MOST_CONNECTIONS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * _MOST_CONNECTIONS if hard == resource.RLIM_INFINITY else min(hard, 2 * _MOST_CONNECTIONS)
    if soft == resource.RLIM_INFINITY:
        return _MOST_CONNECTIONS
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        soft = max(soft, wanted)
    return max(1, min(_MOST_CONNECTIONS, (soft - len(os.listdir("/dev/fd")) - 16) * 3 // 4))


class _NoRepeats(logging.Filter):
    """Clients can cause a warning as often as they like. Each kind is logged once a minute at most."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        place, now = (record.pathname, record.lineno), time.monotonic()
        if now < self._quiet_until.get(place, now):
            return False
        self._quiet_until[place] = now + _REPEAT_SECONDS
        return True
