"""An id for each request, and a line in the log that holds nothing of its prompt."""

from __future__ import annotations

import re
import sys
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..backend import Usage
from ..errors import ApiError
from ..replies.base import new_id

#: An error's message may quote the request, but only after a colon or within quotation marks.
_QUOTATION = re.compile(r""": |\n|(?<!\w)['"]""")
_LONGEST_PATH = 200


@dataclass
class Record:
    """What the handlers learn about a request."""

    id: str = field(default_factory=lambda: new_id("req_"))
    usage: Usage | None = None
    error: ApiError | None = None


def record_of(scope: Scope) -> Record:
    if "record" not in scope:
        scope["record"] = Record()
    record: Record = scope["record"]
    return record


class RequestLog:
    def __init__(self, app: ASGIApp, prints: bool) -> None:
        self._app, self._prints = app, prints

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, start, status, size, whole = record_of(scope), time.perf_counter(), "-", 0, False

        async def send_and_count(message: Message) -> None:
            nonlocal status, size, whole
            if message["type"] == "http.response.start":
                # OpenAI's clients read the first of these, and Anthropic's the second.
                ids = [(name, record.id.encode()) for name in (b"x-request-id", b"request-id")]
                status, message["headers"] = message["status"], [*message["headers"], *ids]
            else:
                size, whole = size + len(message.get("body", b"")), not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_and_count)
        finally:
            if self._prints:
                _print_line(scope, record, f"{status} {size} B {time.perf_counter() - start:.3f} s", whole)


def _print_line(scope: Scope, record: Record, reply: str, whole: bool) -> None:
    path = quote(scope["path"][:_LONGEST_PATH], safe="/:")
    client = (scope.get("client") or "-")[0]
    words = [f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", client, scope["method"], path, reply, record.id]
    if record.usage:
        words += [f"{name}={count}" for name, count in record.usage._asdict().items()]
    if not whole:
        words.append("disconnected")
    if error := record.error:
        words += [f"{name}={value!a}" for name in ("code", "param") if (value := getattr(error, name))]
        words.append(f"reason={_QUOTATION.split(error.message)[0].strip()[:300]!a}")
    print(*words, file=sys.stderr, flush=True)
