"""The socket, and uvicorn on it."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from ..errors import OptionError

_BACKLOG = 2048
#: Longer than clients keep an idle connection, so that they never send on one that is being closed.
_KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Claims the address before a model is loaded. Connections are refused until `serve`."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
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
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again when it has finished, which by default would kill the process.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    listener.listen(_BACKLOG)
    host, port = listener.getsockname()[:2]
    ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    server.run([listener])
