"""A reply that is one generation, as a list of thoughts, texts and calls."""

from __future__ import annotations

import abc
from dataclasses import dataclass

import msgspec

from ...completions.choices import Parts
from ...text.messages import Json
from ...text.reply.scanning import Kind
from .base import Job, event, new_id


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


class BlockReply(abc.ABC):
    """A protocol gives the events of each stage, and the whole reply."""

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

    @abc.abstractmethod
    def begin(self) -> list[Json]: ...

    @abc.abstractmethod
    def open(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def add(self, block: Block, text: str) -> list[Json]: ...

    @abc.abstractmethod
    def close(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def end(self) -> list[Json]: ...

    @abc.abstractmethod
    def whole(self) -> Json: ...
