"""What the replies of all protocols share."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Protocol

import msgspec

from ..completions.choices import Parts
from ..engine import Generation
from ..text.messages import Json
from ..text.scanning import Kind
from ..text.tokenizer import Tokenizer
from .planning import Plan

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


@dataclass
class Block:
    #: Never "arguments": those are a call's text.
    kind: Kind
    index: int
    #: Of the function that it calls.
    name: str
    pieces: list[str]
    id: str

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply:
    """One generation as a list of thoughts, texts and calls. A protocol gives the events, and the whole."""

    behind = finished = False

    def __init__(self, job: Job) -> None:
        self.plan, (self.generation,) = job.plan, job.generations
        self.blocks: list[Block] = []
        self.reason: str | None = None
        self._parts, self._events, self._started = Parts(self.generation, job.plan.reading), 0, False

    def read(self) -> bytes:
        reason, blocks, body = self.generation.finish_reason, self.blocks, self.plan.body
        if self.generation.error:
            raise self.generation.error
        if not (reason or body.stream):
            return b""
        events, self._started = [] if self._started else self.begin(), True
        for kind, text in self._parts.read(reason):
            if kind == "call" or (kind != "arguments" and not (blocks and blocks[-1].kind == kind)):
                events += self.close(blocks[-1]) if blocks else []
                blocks.append(Block(kind, len(blocks), text if kind == "call" else "", [], new_id("")))
                events += self.open(blocks[-1])
            if kind != "call":
                blocks[-1].pieces.append(text)
                events += self.add(blocks[-1], text)
        if reason:
            self.finished, self.reason = True, self._parts.reason(reason)
            if not body.stream:
                return msgspec.json.encode(self.whole())
            events += [*(self.close(blocks[-1]) if blocks else []), *self.end()]
        first, self._events = self._events, self._events + len(events)
        return b"".join(
            [event(self.numbered(each, at), body.pads_events) for at, each in enumerate(events, first)]
        )

    def numbered(self, value: Json, number: int) -> Json:
        return value

    def begin(self) -> list[Json]:
        raise NotImplementedError

    def open(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def add(self, block: Block, text: str) -> list[Json]:
        raise NotImplementedError

    def close(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def end(self) -> list[Json]:
        raise NotImplementedError

    def whole(self) -> Json:
        raise NotImplementedError


def thought_tokens(generation: Generation) -> int:
    return generation.detokenizer.thought_tokens if generation.detokenizer else 0
