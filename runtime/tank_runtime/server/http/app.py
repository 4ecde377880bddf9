"""The paths, the middleware around them, and the sending of replies to clients that may hang up."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ..backend import Backend, Piece
from ..errors import ApiError, as_api_error
from ..routes import ROUTES, Route
from .access import Access, Identify, RefuseForeignPages
from .body_limits import BodyLimits
from .error_replies import error_response, handle_exception
from .request_log import RequestLog, record_of
from .store import ResponseStore

_JSON = "application/json"
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_EXPOSED_HEADERS = ["Retry-After", "x-request-id", "request-id"]
_END = Piece(b"")


def create_app(
    backend: Backend, access: Access, max_body_bytes: int, log_requests: bool = False
) -> Starlette:
    app = Starlette()
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_exception)
    # Each of these goes around the ones before it. A browser's preflight has no key, so CORS is outside that.
    app.add_middleware(Identify, access.api_keys)
    if access.cors_origins:
        methods = ["GET", "POST", "DELETE"]
        app.add_middleware(
            CORSMiddleware, access.cors_origins, methods, ["*"], expose_headers=_EXPOSED_HEADERS
        )
    app.add_middleware(RefuseForeignPages, access)
    app.add_middleware(RequestLog, log_requests)

    limits, store = BodyLimits(max_body_bytes), ResponseStore(max_body_bytes)

    async def ask(route: str) -> bytes:
        return b"".join([piece.data async for piece in backend.reply(route)])

    async def fixed(route: str, media_type: str, request: Request) -> Response:
        return Response(await ask(route), media_type=media_type)

    async def model(request: Request) -> Response:
        name = request.path_params["name"]
        for entry in msgspec.json.decode(await ask("models"))["data"]:
            if entry["id"] == name:
                return JSONResponse(entry)
        raise ApiError(404, f"There is no model called {name!r}.", "model", "model_not_found")

    async def stored_response(request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError(400, "A stored response cannot be streamed.", "stream", "unsupported_parameter")
        stored = store.response(request.scope["credential"], request.path_params["response_id"])
        return Response(stored, media_type=_JSON)

    async def delete_response(request: Request) -> Response:
        store.delete(request.scope["credential"], response_id := request.path_params["response_id"])
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    async def generated(route: str, request: Request) -> Response:
        return _Generated(backend, route, limits, store)

    app.add_route("/health", functools.partial(fixed, "health", _JSON))
    app.add_route("/metrics", functools.partial(fixed, "metrics", "text/plain; version=0.0.4"))
    app.add_route("/tokenizer_info", functools.partial(fixed, "tokenizer", _JSON))
    app.add_route("/v1/models", functools.partial(fixed, "models", _JSON))
    app.add_route("/v1/models/{name:path}", model)
    app.add_route("/v1/responses/{response_id}", stored_response)
    app.add_route("/v1/responses/{response_id}", delete_response, ["DELETE"])
    for name, route in ROUTES.items():
        for path in (route.path, *route.aliases):
            app.add_route(path, functools.partial(generated, name), ["POST"])
    return app


class _Generated(Response):
    """Sends a backend's reply, and closes it as soon as the client hangs up, streaming or not."""

    def __init__(self, backend: Backend, route: str, limits: BodyLimits, store: ResponseStore) -> None:
        super().__init__()
        self._backend, self._route, self._limits, self._store = backend, route, limits, store

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._limits.read(Request(scope, receive)) as body, asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(self._send(body, scope, receive, send))
            # The body has been read, so all that can still arrive is the news of a disconnect.
            listening = tasks.create_task(_next_message(receive))
            listening.add_done_callback(lambda _: sending.cancel())
            sending.add_done_callback(lambda _: listening.cancel())

    async def _send(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._pieces(body, scope)) as pieces:
            try:
                first = await anext(pieces)
                second = _END if first.streamed else await anext(pieces, _END)
            except Exception as error:
                return await error_response(scope, as_api_error(error))(scope, receive, send)
            if first.streamed:
                await _send_events(ROUTES[self._route], first.data, pieces, scope, send)
            elif second.data:
                await _send_long_body(first.data + second.data, pieces, send)
            else:
                await Response(first.data, media_type=_JSON)(scope, receive, send)

    async def _pieces(self, body: bytes, scope: Scope) -> AsyncGenerator[Piece, None]:
        """A response is stored before its end is sent, so that the client's next request finds it."""
        credential, record = scope["credential"], record_of(scope)
        expanded = self._store.expand(credential, body) if self._route == "responses" else body
        with self._limits.hold(0 if expanded is body else len(expanded)):
            async with contextlib.aclosing(self._backend.reply(self._route, expanded, credential)) as pieces:
                async for piece in pieces:
                    record.usage = piece.usage or record.usage
                    if piece.to_store:
                        self._store.keep(credential, expanded, piece.to_store)
                    yield piece


async def _send_events(
    route: Route, data: bytes, pieces: AsyncIterator[Piece], scope: Scope, send: Send
) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    events, last = 0, b""
    while data:
        await send({"type": "http.response.body", "body": data, "more_body": True})
        events += data.count(b"\n\n")
        try:
            data = (await anext(pieces, _END)).data
        except Exception as error:
            record_of(scope).error = failure = as_api_error(error)
            data, last = b"", route.error_event(failure, events)
    await send({"type": "http.response.body", "body": last})


async def _send_long_body(data: bytes, pieces: AsyncIterator[Piece], send: Send) -> None:
    """A piece is made only when the client has taken those before. An error breaks the connection."""
    await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
    while data:
        await send({"type": "http.response.body", "body": data, "more_body": True})
        data = (await anext(pieces, _END)).data
    await send({"type": "http.response.body"})


async def _next_message(receive: Receive) -> None:
    await receive()
