"""The thread that steps the engine, and wakes the requests that have news."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from ..engine import Engine, Generation
from .errors import log
from .token_gaps import TokenGaps

_RATE_SECONDS = 10
#: Beyond this rate over all streams, a chunk holds several tokens, as sending each would starve the engine.
_CHUNKS_PER_SECOND = 5000
#: A new request waits for the step in progress and then for its own, so steps are kept under this if they can
#: be. Below the least budget, a step would spend its time on reading weights.
_STEP_SECONDS, _LEAST_PREFILL_BUDGET = 0.4, 64


class Driver:
    """Its methods belong to one event loop, which is woken at most once a step.

    A generation has news when it has gained a token or ended. A step's news waits until the device has the
    next step, because sending it takes Python's lock and would keep the device idle for milliseconds.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        #: Whether the latest step ran to its end.
        self.healthy = True
        self.token_gaps = TokenGaps()
        #: Times at least a second apart, each with the tokens generated until then.
        self._counts = deque([(-math.inf, 0)], maxlen=_RATE_SECONDS + 1)
        self._news: dict[Generation, asyncio.Event] = {}
        #: The generations whose every token is news. For the others, only the first and the end are.
        self._streamed: set[Generation] = set()
        self._unstarted: set[Generation] = set()
        self._next_chunks = 0.0
        self._prefill_budget = (
            engine.scheduler.step_tokens if engine.prefers_long_steps else _LEAST_PREFILL_BUDGET
        )
        self._work, self._closed = threading.Event(), False
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def running(self, generations: Sequence[Generation], stream: bool) -> Iterator[asyncio.Event]:
        """Runs them while the block lasts. The event is set whenever one has news."""
        if self._thread is None:
            loop = asyncio.get_running_loop()
            self._thread = threading.Thread(target=self._run, args=(loop,), name="tank-engine", daemon=True)
            self._thread.start()
        news = asyncio.Event()
        try:
            self._news.update(dict.fromkeys(generations, news))
            self._streamed.update(generations if stream else ())
            self._unstarted.update(generations)
            self.engine.add(*generations)
            self._work.set()
            yield news
        finally:
            self.engine.abort(*generations)
            self._streamed.difference_update(generations)
            self._unstarted.difference_update(generations)
            for generation in generations:
                del self._news[generation]

    def tokens_per_second(self) -> float:
        """Returns the average over the last few seconds."""
        start, total = time.monotonic() - _RATE_SECONDS, self.engine.generated_tokens
        before = next((tokens for when, tokens in self._counts.copy() if when >= start), total)
        return (total - before) / _RATE_SECONDS

    def close(self) -> None:
        """Waits for the step in progress."""
        self._closed = True
        self._work.set()
        if self._thread:
            self._thread.join()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        engine = self.engine
        unsent: deque[list[Generation] | None] = deque()

        def send() -> None:
            while unsent:
                with contextlib.suppress(RuntimeError):  # The server may have ended during the step.
                    loop.call_soon_threadsafe(self._announce, unsent.popleft())

        while not self._closed:
            self._work.wait()
            self._work.clear()
            while engine.busy and not self._closed:
                if (now := time.monotonic()) - self._counts[-1][0] >= 1:
                    self._counts.append((now, engine.generated_tokens))
                changed = self._step(send)
                if changed != []:
                    unsent.append(changed)
            send()

    def _step(self, meanwhile: Callable[[], None]) -> list[Generation] | None:
        """Returns the generations with news, or None if all have. `meanwhile` runs while the device works."""
        scheduler, start = self.engine.scheduler, time.monotonic()
        scheduler.prefill_budget = self._prefill_budget
        try:
            step = self.engine.submit()
            meanwhile()
            changed = self.engine.commit(step)
        except Exception:  # The engine has failed its generations, and can take new ones.
            log.exception("A step of the model failed.")
            self.healthy = False
            self.token_gaps.forget_generations()
            return None
        self.healthy, now = True, time.monotonic()
        self.token_gaps.observe(changed, now)
        if now - start > _STEP_SECONDS and not self.engine.prefers_long_steps:
            self._prefill_budget = max(_LEAST_PREFILL_BUDGET, self._prefill_budget // 2)
        elif scheduler.hit_prefill_budget and now - start < _STEP_SECONDS / 2:
            self._prefill_budget = min(scheduler.step_tokens, 2 * self._prefill_budget)
        urgent = [each for each in changed if each.finish_reason or each in self._unstarted]
        self._unstarted.difference_update(urgent)
        if not self._streamed or now < self._next_chunks:
            return urgent
        started = [each for each in self._streamed.copy() if each.logprobs]
        self._next_chunks = now + len(started) / _CHUNKS_PER_SECOND
        return urgent + started

    def _announce(self, changed: list[Generation] | None) -> None:
        for generation in self._news if changed is None else changed:
            if news := self._news.get(generation):
                news.set()
