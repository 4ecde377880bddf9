"""A line for each request. It holds nothing that a client wrote: no body, header, query or unknown path."""

from __future__ import annotations

import http
import sys
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class RequestLog:
    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app, self._routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, size, whole = time.perf_counter(), "-", 0, False

        async def noting(message: Message) -> None:
            nonlocal status, size, whole
            if message["type"] == "http.response.start":
                status = message["status"]
            else:
                size, whole = size + len(message.get("body", b"")), not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            known = (route for route in self._routes if route.matches(scope)[0] != Match.NONE)
            method = scope["method"] if scope["method"] in http.HTTPMethod.__members__ else "-"
            request = f"{(scope.get('client') or '-')[0]} {method} {getattr(next(known, None), 'path', '-')}"
            reply = f"{status} {size} B {time.perf_counter() - start:.3f} s" + " disconnected" * (not whole)
            print(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {request} {reply}", file=sys.stderr, flush=True)
