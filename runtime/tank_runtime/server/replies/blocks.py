"""A reply that is one generation, as a list of thoughts, texts and calls."""

from __future__ import annotations

import abc
from dataclasses import dataclass

import msgspec

from ...completions.choices import Parts
from ...text.messages import Json
from ...text.reply.scanning import Kind
from ..requests.bodies import ChatRequest
from ..requests.tools import Origin
from .base import BaseReply, Job, event, new_id
from .custom_input import CustomInput


@dataclass
class Block:
    #: This is never "arguments". Those are the text of a "call".
    kind: Kind
    index: int
    #: The tool, if the block is a call.
    origin: Origin
    pieces: list[str]
    id: str

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(BaseReply):
    """A protocol gives the events of each stage, and the whole reply."""

    def __init__(self, job: Job) -> None:
        self.plan, (self.generation,) = job.plan, job.generations
        self.blocks: list[Block] = []
        self.reason: str | None = None
        self._parts, self._events, self._started = Parts(self.generation, job.plan.reading), 0, False
        assert isinstance(job.plan.body, ChatRequest)
        self._origins, self._custom_input = job.plan.body.origins, CustomInput()

    def read(self) -> bytes:
        reason, blocks, body = self.generation.finish_reason, self.blocks, self.plan.body
        if self.generation.error:
            raise self.generation.error
        if not (reason or body.stream):
            return b""
        events, self._started = [] if self._started else self.begin(), True
        for kind, text in self._parts.read(reason):
            events += self._take(kind, text)
        if reason:
            self.finished, self.reason = True, self._parts.reason(reason)
            if not body.stream:
                return msgspec.json.encode(self.whole())
            events += [*(self.close(blocks[-1]) if blocks else []), *self.end()]
        first, self._events = self._events, self._events + len(events)
        return b"".join(
            [event(self.numbered(each, at), body.pads_events) for at, each in enumerate(events, first)]
        )

    def _take(self, kind: Kind, text: str) -> list[Json]:
        blocks, events = self.blocks, []
        if kind == "call" or (kind != "arguments" and not (blocks and blocks[-1].kind == kind)):
            if blocks:
                events += self.close(blocks[-1])
            name = text if kind == "call" else ""
            origin = self._origins.get(name) or Origin("function", name)
            blocks.append(Block(kind, len(blocks), origin, [], new_id("")))
            self._custom_input = CustomInput()
            events += self.open(blocks[-1])
        if kind == "arguments" and blocks[-1].origin.type == "custom":
            text = self._custom_input.push(text)
        if kind != "call" and text:
            blocks[-1].pieces.append(text)
            events += self.add(blocks[-1], text)
        return events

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
