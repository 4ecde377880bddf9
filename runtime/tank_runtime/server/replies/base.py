"""What the replies of all protocols share."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Protocol

import msgspec

from ...engine import Generation
from ...text.messages import Json
from ...text.tokenization.tokenizer import Tokenizer
from ..requests.planning import Plan

#: A padded event's length is a multiple of this, so that it says little about the tokens in it.
_PADDED_BYTES = 128


@dataclass(frozen=True)
class Job:
    plan: Plan
    #: `plan.body.n` for each prompt, one prompt after another.
    generations: list[Generation]
    tokenizer: Tokenizer | None


@dataclass(frozen=True)
class StreamStart:
    """The first piece of a reply that is server-sent events."""

    events: bytes

    def __bytes__(self) -> bytes:
        return self.events


Piece = bytes | StreamStart


class Reply(Protocol):
    #: Whether `read` has given everything, and whether it has more to give at once.
    finished: bool
    behind: bool

    def read(self) -> bytes:
        """The next piece, which may be empty: a stream's new events, or else some of a finished reply."""


def event(value: Json, padded: bool = False) -> bytes:
    """It is named after its `type`, if it has one."""
    data = msgspec.json.encode(value)
    if padded:
        padding = secrets.token_hex(_PADDED_BYTES)[: -len(data) % _PADDED_BYTES]
        data = b'%b,"obfuscation":"%b"}' % (data[:-1], padding.encode())
    return (b"event: %b\n" % value["type"].encode() if "type" in value else b"") + b"data: %b\n\n" % data


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def thought_tokens(generation: Generation) -> int:
    return generation.detokenizer.thought_tokens if generation.detokenizer else 0
