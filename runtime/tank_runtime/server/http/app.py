"""The routes, the API key, the limits on a body, and clients that hang up."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Protocol

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import ApiError, as_api_error, queue_full
from ..replies.base import Piece, StreamStart
from ..routes import ROUTES, Route, error_body
from .request_log import RequestLog

_BODY_SECONDS = 60
#: The bodies in memory may add up to this many of the largest. Beyond that, only small ones are taken.
_HELD_BODIES, _SMALL_BODY_BYTES = 256, 64 << 10
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Backend(Protocol):
    def reply(self, route: str, body: bytes) -> AsyncGenerator[Piece, None]:
        """Answers "health", "metrics", "models", "tokenizer" or one of `ROUTES`, or raises `ApiError`.

        It yields a body in one piece or more, or a `StreamStart` with the first token and then more events.
        Closing it ends the work.
        """

    def close(self) -> None: ...


def create_app(
    backend: Backend,
    api_key: str | None,
    max_body_bytes: int,
    cors_origins: Sequence[str] = (),
    log_requests: bool = False,
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    if api_key is not None:
        app.add_middleware(_RequireKey, api_key)
    if cors_origins:  # Outside the key, which a browser's preflight does not have.
        app.add_middleware(
            CORSMiddleware, cors_origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"]
        )
    if log_requests:
        app.add_middleware(RequestLog, app.routes)

    bodies = _Bodies(max_body_bytes)

    async def ask(route: str) -> bytes:
        return b"".join([bytes(piece) async for piece in backend.reply(route, b"")])

    @app.get("/health")
    async def health() -> Response:
        return Response(await ask("health"), media_type="application/json")

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await ask("metrics"), media_type="text/plain; version=0.0.4")

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return Response(await ask("tokenizer"), media_type="application/json")

    @app.get("/v1/models")
    async def models() -> Response:
        return Response(await ask("models"), media_type="application/json")

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        for entry in msgspec.json.decode(await ask("models"))["data"]:
            if entry["id"] == name:
                return JSONResponse(entry)
        raise ApiError(404, f"There is no model called {name!r}.", "model", "model_not_found")

    def add_route(name: str) -> None:
        @app.post(ROUTES[name].path)
        async def generated() -> Response:
            return _Generated(backend, name, bodies)

    for name in ROUTES:
        add_route(name)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        return JSONResponse(error_body(request.scope["path"], refusal), refusal.status, error.headers)
    return _error_response(request.scope, as_api_error(error))


def _error_response(scope: Scope, error: ApiError) -> Response:
    return JSONResponse(error_body(scope["path"], error), error.status, _ERROR_HEADERS.get(error.status))


class _Bodies:
    def __init__(self, limit: int) -> None:
        self._limit, self._room = limit, _HELD_BODIES * limit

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

    def _check(self, size: int) -> None:
        if size > self._limit:
            message = f"The body is larger than {self._limit:,} bytes (--max-body-bytes)."
            raise ApiError(413, message, code="body_too_large")
        if self._room < 0 and size > _SMALL_BODY_BYTES:
            raise queue_full()


class _RequireKey:
    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app, self._key = app, api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != "/health":
            headers = Headers(scope=scope)
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
            if not any(secrets.compare_digest(key.strip().encode("latin-1"), self._key) for key in keys):
                message = (
                    "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key`."
                )
                app = _error_response(scope, ApiError(401, message, code="invalid_api_key"))
        await app(scope, receive, send)


class _Generated(Response):
    """Sends a backend's reply, and closes it as soon as the client hangs up, streaming or not."""

    def __init__(self, backend: Backend, route: str, bodies: _Bodies) -> None:
        super().__init__()
        self._backend, self._route, self._bodies = backend, route, bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._bodies.read(Request(scope, receive)) as body, asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(self._send(body, scope, receive, send))
            # The body has been read, so all that can still arrive is the news of a disconnect.
            listening = tasks.create_task(_next_message(receive))
            listening.add_done_callback(lambda _: sending.cancel())
            sending.add_done_callback(lambda _: listening.cancel())

    async def _send(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._backend.reply(self._route, body)) as pieces:
            try:
                first = await anext(pieces)
                piece, streamed = bytes(first), isinstance(first, StreamStart)
                second = b"" if streamed else bytes(await anext(pieces, b""))
            except Exception as error:
                return await _error_response(scope, as_api_error(error))(scope, receive, send)
            if streamed:
                await _send_events(ROUTES[self._route], piece, pieces, send)
            elif second:
                await _send_long_body(piece + second, pieces, send)
            else:
                await Response(piece, media_type="application/json")(scope, receive, send)


async def _send_events(route: Route, piece: bytes, pieces: AsyncIterator[Piece], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    sent, last = 0, b""
    while piece:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        sent += piece.count(b"\n\n")
        try:
            piece = bytes(await anext(pieces, b""))
        except Exception as error:
            piece, last = b"", route.error_event(as_api_error(error), sent)
    await send({"type": "http.response.body", "body": last})


async def _send_long_body(piece: bytes, pieces: AsyncIterator[Piece], send: Send) -> None:
    """A piece is made only when the client has taken those before. An error breaks the connection."""
    await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
    while piece:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        piece = bytes(await anext(pieces, b""))
    await send({"type": "http.response.body"})


async def _next_message(receive: Receive) -> None:
    await receive()
