"""A reply as it is written."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Self

from ..engine import Engine, Generation
from ..text.reply.scanning import Part
from .choices import Parts
from .results import Completion, completion


class Stream:
    """Yields the answer's text, to `for` or to `async for`. The work starts at the first piece."""

    def __init__(self, engine: Engine, generation: Generation, parts: Parts) -> None:
        self._engine: Engine | None = engine
        self._generation, self._parts, self._lock = generation, parts, threading.Lock()
        self._abort: weakref.finalize | None = None
        self._seen, self._read, self._unsent = len(generation.tokens), list[Part](), deque[Part]()
        self._completion: Completion | None = None

    def close(self) -> None:
        """Ends the work and the iteration. Any thread may call it."""
        with self._lock:
            self._engine = None
            if self._abort:
                self._abort()

    def parts(self) -> Iterator[Part]:
        """Yields each piece with its kind: "text", "thought", "call" (a function's name) or "arguments"."""
        while True:
            if self._unsent and (self._engine or self._completion):
                yield self._unsent.popleft()
            elif self._completion:
                return
            else:
                self._advance()

    def result(self) -> Completion:
        """Waits for the whole reply and returns it. A closed stream gives as much as had been read."""
        while not self._completion:
            self._advance()
        return self._completion

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(text for kind, text in self.parts() if kind == "text")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        import asyncio

        try:
            text = await asyncio.to_thread(next, self, None)
        except asyncio.CancelledError:
            self.close()
            raise
        if text is None:
            raise StopAsyncIteration
        return text

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _advance(self) -> None:
        generation = self._generation
        try:
            with self._lock:
                if (engine := self._engine) and not self._abort:
                    self._abort = weakref.finalize(self, engine.abort, generation)
                    engine.add(generation)
            if engine:
                engine.run_until(self._has_news)
        except BaseException:
            self.close()
            raise
        self._seen, reason = len(generation.tokens), generation.finish_reason
        if self._engine is None:
            self._unsent.clear()
            reason = "abort"
        else:
            self._unsent += (parts := self._parts.read(reason))
            self._read += parts
        if reason:
            self._completion = completion(generation, self._read, self._parts.reason(reason))
            self.close()
            if generation.error and reason != "abort":
                raise generation.error

    def _has_news(self) -> object:
        return len(self._generation.tokens) > self._seen or self._generation.finish_reason or not self._engine
