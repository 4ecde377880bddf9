"""Errors in OpenAI's shape."""

from __future__ import annotations

import logging
from typing import Any

from ..errors import RequestError, SourceError, StageLostError, TankError
from ..text.messages import FieldError

log = logging.getLogger("tank.server")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 1000


class ApiError(TankError):
    """A request that ends with this HTTP status."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, param, code)
        self.status, self.message, self.param, self.code = status, message, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        # A message may quote the request.
        message = self.message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def queue_full() -> ApiError:
    return ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")


def as_api_error(error: Exception) -> ApiError:
    """Gives any error its HTTP status, and logs those that are not the client's fault."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, FieldError):
        return ApiError(400, str(error), error.param, error.code)
    if isinstance(error, RequestError | SourceError):
        return ApiError(400, str(error))
    if isinstance(error, StageLostError):
        return ApiError(503, f"{error} Send the request again.", code="stage_lost")
    if isinstance(error, TankError):
        log.error("A request failed: %s", error)
        return ApiError(500, str(error))
    log.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")
