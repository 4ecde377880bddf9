"""An error as an HTTP response, in the shape of the route's protocol."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from ..errors import ApiError, as_api_error
from ..routes import error_body
from .request_log import record_of

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_response(scope: Scope, error: ApiError) -> Response:
    record_of(scope).error = error
    return JSONResponse(error_body(scope["path"], error), error.status, _HEADERS.get(error.status))


async def handle_exception(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(request.scope, as_api_error(error))
    refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
    response = error_response(request.scope, refusal)
    response.headers.update(error.headers or {})
    return response
