"""What the HTTP side asks of whatever runs the model, in this process or on a cluster."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int


@dataclass(slots=True)
class Piece:
    """Some of a reply's body."""

    data: bytes
    #: Whether the reply is server-sent events.
    streamed: bool = False
    #: The first and the last piece from the model have the counts so far.
    usage: Usage | None = None
    #: The last piece has the whole response as JSON, if that is to be stored.
    to_store: bytes = b""


class Sizes(NamedTuple):
    context_tokens: int
    kv_cache_tokens: int
    kv_cache_bytes: int
    #: Of the weights and the cache together.
    memory_bytes: int


class Backend(Protocol):
    def reply(self, route: str, body: bytes = b"", credential: bytes = b"") -> AsyncGenerator[Piece, None]:
        """Answers "health", "metrics", "models", "tokenizer" or one of `ROUTES`, or raises `ApiError`.

        A stream's first piece comes with its first token. Closing the generator ends the work.
        `credential` is a digest of the client's API key.
        """

    def sizes(self) -> Sizes: ...

    def close(self) -> None: ...
