"""The routes, the API key, the limits on a body, and clients that hang up."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator
from typing import Protocol

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError, as_api_error
from .replies import DONE, event

_BODY_SECONDS = 60
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Backend(Protocol):
    def reply(self, route: str, body: bytes) -> AsyncGenerator[bytes, None]:
        """Answers "health", "metrics", "models", "completion" or "chat", or raises `ApiError`.

        It yields one whole body, or server-sent events from the first token on. Closing it ends the work.
        """

    def close(self) -> None: ...


def create_app(backend: Backend, api_key: str | None, max_body_bytes: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    if api_key is not None:
        app.add_middleware(_RequireKey, api_key)

    async def ask(route: str) -> bytes:
        return b"".join([piece async for piece in backend.reply(route, b"")])

    @app.get("/health")
    async def health() -> Response:
        return Response(await ask("health"), media_type="application/json")

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await ask("metrics"), media_type="text/plain; version=0.0.4")

    @app.get("/v1/models")
    async def models() -> Response:
        return Response(await ask("models"), media_type="application/json")

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        for entry in msgspec.json.decode(await ask("models"))["data"]:
            if entry["id"] == name:
                return JSONResponse(entry)
        raise ApiError(404, f"There is no model called {name!r}.", "model", "model_not_found")

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return _Generated(backend.reply("completion", await _read_body(request, max_body_bytes)))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return _Generated(backend.reply("chat", await _read_body(request, max_body_bytes)))

    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        return JSONResponse(refusal.body(), refusal.status, error.headers)
    return _error_response(as_api_error(error))


def _error_response(error: ApiError) -> Response:
    return JSONResponse(error.body(), error.status, _ERROR_HEADERS.get(error.status))


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(
        413, f"The body is larger than {limit:,} bytes (--max-body-bytes).", code="body_too_large"
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    return bytes(body)


class _RequireKey:
    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app, self._key = app, api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(
                key.strip().encode("latin-1"), self._key
            ):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                app = _error_response(ApiError(401, message, code="invalid_api_key"))
        await app(scope, receive, send)


class _Generated(Response):
    """Sends a backend's reply, and closes it as soon as the client hangs up, streaming or not."""

    def __init__(self, pieces: AsyncGenerator[bytes, None]) -> None:
        super().__init__()
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(self._send(scope, receive, send))
            # The body has been read, so all that can still arrive is the news of a disconnect.
            listening = tasks.create_task(_next_message(receive))
            listening.add_done_callback(lambda _: sending.cancel())
            sending.add_done_callback(lambda _: listening.cancel())

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._pieces) as pieces:
            try:
                piece = await anext(pieces)
            except Exception as error:
                return await _error_response(as_api_error(error))(scope, receive, send)
            if not piece.startswith(b"data:"):
                return await Response(piece, media_type="application/json")(scope, receive, send)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            while not piece.endswith(DONE):
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                try:
                    piece = await anext(pieces)
                except Exception as error:
                    piece = event(as_api_error(error).body()) + DONE
            await send({"type": "http.response.body", "body": piece})


async def _next_message(receive: Receive) -> None:
    await receive()
