"""A model in stages. A batch passes through them in turn, so several batches keep all of them at work.

The last stage is an ordinary session, which samples. What one stage hands to the next goes through host
memory, as IREE has no copy from one GPU to another. Whichever thread waits for a result moves the batches on.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..bundle import sizing
from ..bundle.manifest import Manifest
from ..errors import StageLostError
from ..machine.driver import Driver
from ..machine.hardware import pause
from .batch import TOKEN, Batch, Constraints, Sampling, Scoring
from .session import PendingStep
from .stage import Assignment, Stage
from .steps import Arrays, Cache
from .weights import Weights

#: A GPU's step of up to so many rows is polled, since the time to wake a thread would show.
_POLLED_ROWS = 64
#: The longest that a waiting thread sleeps before it looks again.
_NAP_SECONDS = 0.05


class Polled:
    """A `Future` for work that its device marks as done in host memory."""

    def __init__(self, has_arrived: Callable[[], bool], collect: Callable[[float], Any]) -> None:
        self._has_arrived, self._result = has_arrived, None
        self._collect: Callable[[float], Any] | None = collect

    def done(self) -> bool:
        # Once the result is read, the mark may stand for later work.
        return self._collect is None or self._has_arrived()

    def result(self) -> Any:
        if self._collect:
            self._result, self._collect = self._collect(0), None
        return self._result


Pending = Future[Any] | Polled


class EarlierStage(Protocol):
    """A stage before the last, in this process or on another machine."""

    gpus: set[str]
    streams_experts: bool

    def room(self) -> tuple[str, sizing.Room]:
        """The name of its memory, which other stages may share, and what is left of that."""

    def new_cache(self, pages: int) -> Any: ...

    def set_adapters(self, adapters: NDArray[np.float32]) -> None: ...

    def prepare(self, batch: Batch, cache: Any, streams: tuple[int, ...]) -> Callable[[Arrays], Pending]:
        """As `Stage.prepare`, once the batch before is done."""


class LocalStage:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._thread = stage, ThreadPoolExecutor(1, "tank-stage")
        self.gpus, self.streams_experts = stage.gpus, stage.streams_experts
        self.new_cache, self.set_adapters = stage.new_cache, stage.set_adapters

    def room(self) -> tuple[str, sizing.Room]:
        return self._stage.program.device.driver.label, self._stage.rooms()[0]

    def prepare(self, batch: Batch, cache: Any, streams: tuple[int, ...]) -> Callable[[Arrays], Pending]:
        stage, prepare = self._stage, functools.partial(self._stage.prepare, batch, cache, streams)
        if stage.steps.polls and len(batch.rows) <= _POLLED_ROWS:
            launch, has_arrived = prepare(), functools.partial(stage.steps.has_arrived, "forward")
            return lambda carried: Polled(has_arrived, launch(carried))
        return lambda carried: self._thread.submit(lambda: prepare()(carried)(1e-4))


@dataclasses.dataclass(eq=False)
class _Pass:
    """A batch on its way to the last stage."""

    batch: Batch
    cache: Cache
    streams: tuple[int, ...]
    #: The draw whose tokens its rows are fed.
    draw: Pending | None
    carried: Arrays = dataclasses.field(default_factory=dict)
    #: What starts it on its next stage, once that has got it ready.
    launch: Callable[[Arrays], Pending] | None = None
    arrived: bool = False
    error: BaseException | None = None


class Pipeline(Stage):
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        driver: Driver,
        own: Assignment,
        weights: Weights,
        earlier: Sequence[EarlierStage],
    ) -> None:
        super().__init__(folder, manifest, driver, own, weights)
        self.stages, self._earlier = len(earlier) + 1, earlier
        self._queues = [deque[_Pass]() for _ in earlier]
        self._running: dict[int, tuple[_Pass, Pending]] = {}
        self._flow, self._thread = threading.Lock(), ThreadPoolExecutor(1, "tank-stage")
        self._logits_lock = threading.Lock()
        #: The latest draw, and the rows of its step.
        self._draw: Pending | None = None
        self._rows = 0
        #: Set when a stage has lost its cache, until the engine has been told.
        self._loss: StageLostError | None = None

    def join(self, name: str) -> None:
        """Takes on the limits of the earlier stages, once those have loaded. `name` is its memory's."""
        self._name = name
        stages: list[Any] = [*self._earlier, self]
        self.streams_experts = any(each.streams_experts for each in stages)
        self.gpus = {gpu for each in stages for gpu in each.gpus}
        on_gpus = all(room.is_gpu for room in self.rooms())
        # A CPU is as fast on half the rows, and the more pieces a prompt has, the more its stages overlap.
        self.step_tokens = sizing.step_size(on_gpus, self.streams_experts) // (1 if on_gpus else 2)

    def rooms(self) -> list[sizing.Room]:
        own, rooms = (self._name, super().rooms()[0]), dict[str, sizing.Room]()
        for name, room in (*(each.room() for each in self._earlier), own):
            shared = rooms.pop(name).page_bytes if name in rooms else 0
            rooms[name] = room._replace(page_bytes=room.page_bytes + shared)
        return list(rooms.values())

    def new_cache(self, pages: int) -> Cache:
        cache = super().new_cache(pages)
        cache.earlier = [each.new_cache(pages) for each in self._earlier]
        return cache

    def set_adapters(self, adapters: NDArray[np.float32]) -> None:
        super().set_adapters(adapters)
        for each in self._earlier:
            each.set_adapters(adapters)

    def logits(self, batch: Batch, cache: Cache) -> NDArray[np.float32]:
        entered = self._enter(batch, cache, ())
        self._wait_until(lambda: entered.arrived, 1e-4)
        if entered.error:
            raise entered.error
        with self._logits_lock:
            self.prepare(batch, cache, (), self._logits_steps)(entered.carried)
            with self.lock:
                return self._fetch_logits(batch)

    def forward(self, batch: Batch, cache: Cache, streams: tuple[int, ...] = ()) -> Callable[[], None]:
        """Starts a batch on the first stage. Call the result to run the last, for the batches in order."""
        entered = self._enter(batch, cache, streams)

        def finish() -> None:
            self._rows = len(batch.rows)
            launch = self.prepare(entered.batch, cache, streams)
            self._wait_until(lambda: entered.arrived, 0 if self._rows <= _POLLED_ROWS else 1e-4)
            self._raise_loss()
            if entered.error:
                raise entered.error
            launch(entered.carried)

        return finish

    def sample(
        self,
        cache: Cache,
        sampling: Sampling,
        constraints: Constraints | None = None,
        scoring: Scoring | None = None,
    ) -> PendingStep:
        wait = super().sample(cache, sampling, constraints, scoring)
        draw: Pending
        if self.steps.polls:
            draw = Polled(functools.partial(self.steps.has_arrived, "sample"), wait)
        else:
            draw = self._thread.submit(wait, 0)
        self._draw = draw

        def result(poll_seconds: float) -> Any:
            self._wait_until(draw.done, poll_seconds if self._rows > _POLLED_ROWS else 0, draw)
            with self._flow:
                return draw.result()

        return result

    def _enter(self, batch: Batch, cache: Cache, streams: tuple[int, ...]) -> _Pass:
        assert not batch.acceptance, "Proposals are accepted on the host, as the first stage has no tokens."
        # The host feeds the tokens, into a copy of the rows.
        own = dataclasses.replace(batch, rows=batch.rows.copy(), fed=False) if batch.fed else batch
        entered = _Pass(own, cache, streams, self._draw if batch.fed else None)
        with self._flow:
            self._queues[0].append(entered)
            self._move_on()
        return entered

    def _raise_loss(self) -> None:
        """The loss may have shown in a batch that the engine has dropped. All that follow it are wrong."""
        with self._flow:
            if (loss := self._loss) is None:
                return
            running = (each for each, _ in self._running.values())
            for each in (*running, *(each for queue in self._queues for each in queue)):
                each.error = loss
            self._loss = None
        raise loss

    def _wait_until(self, done: Callable[[], bool], poll_seconds: float, own: Pending | None = None) -> None:
        while True:
            with self._flow:
                # What `done` waits for may free a batch, which should start before the caller goes on.
                finished = done()
                self._move_on()
                if finished or done():
                    return
                pending = [each for _, each in self._running.values()] + ([own] if own else [])
            if any(isinstance(each, Polled) for each in pending) or not pending:
                pause(poll_seconds)
            else:
                concurrent.futures.wait(pending, _NAP_SECONDS, "FIRST_COMPLETED")  # type: ignore[arg-type]

    def _move_on(self) -> None:
        for index, queue in enumerate(self._queues):
            if (running := self._running.get(index)) and running[1].done():
                del self._running[index]
                self._leave(index, *running)
            while queue and index not in self._running and (not queue[0].draw or queue[0].draw.done()):
                self._begin(index, queue.popleft())
        for index, queue in enumerate(self._queues):
            coming = queue[0] if queue else self._running.get(index - 1, (None,))[0]
            if coming and index not in self._running and not (coming.launch or coming.error):
                with _failing(coming):
                    coming.launch = self._prepare(index, coming)

    def _prepare(self, index: int, each: _Pass) -> Callable[[Arrays], Pending]:
        return self._earlier[index].prepare(each.batch, each.cache.earlier[index], each.streams)

    def _begin(self, index: int, each: _Pass) -> None:
        with _failing(each):
            if each.draw and not each.error:
                self._feed(each.batch.rows, each.draw.result().tokens)
            launch, each.launch, each.draw = each.launch, None, None
            if not each.error:
                self._running[index] = each, (launch or self._prepare(index, each))(each.carried)
        each.arrived = each.error is not None

    def _leave(self, index: int, each: _Pass, pending: Pending) -> None:
        was_wanted = not each.error
        with _failing(each):
            each.carried = pending.result()
        if was_wanted and isinstance(each.error, StageLostError):
            self._loss = each.error
        if each.error or index + 1 == len(self._queues):
            each.arrived = True
        else:
            self._queues[index + 1].append(each)

    def _feed(self, rows: NDArray[np.int32], drawn: NDArray[np.int32]) -> None:
        """A row that drew from logits that were not finite is dropped, but its token must be a real one."""
        tokens, last = drawn.tolist(), self.model.vocab_size - 1
        rows[:, TOKEN] = [t if t >= 0 else min(max(tokens[~t], 0), last) for t in rows[:, TOKEN].tolist()]


@contextlib.contextmanager
def _failing(each: _Pass) -> Iterator[None]:
    """An error belongs to its batch, and not to the thread that happens to move it. Ctrl-C is for both."""
    try:
        yield
    except Exception as error:
        each.error = error
    except BaseException as error:
        each.error, each.arrived = error, True
        raise
