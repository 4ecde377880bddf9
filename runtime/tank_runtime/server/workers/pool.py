"""Starts workers, gives them requests to plan, and keeps a few for later ones."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from ...errors import RequestError
from ...machine.hardware import cpu_count
from ..errors import ApiError
from ..requests.fields import log_ignored
from ..requests.planning import Facts, Plan
from .forking import Forker
from .limiter import Limiter
from .process import MEMORY_BYTES, Answer, Decoding, Task, Tiles
from .remote import RemoteGrammar, RemoteWorker, WorkerLost
from .spawning import Spawner

Starter = Forker if sys.platform == "linux" else Spawner
#: A request that needs more CPU time than the first starts again, in a queue where it holds up no quick one.
_QUICK_SECONDS, _SLOW_SECONDS, _SLOW_SECONDS_PER_MIB = 0.25, 5, 2
_DECODING_SECONDS = 20
#: A few workers that have finished wait for another task.
_MOST_IDLE = 16
#: A worker that has seen tools waits longer, because an agent's next turn can use what it has prepared.
_AGENT_IDLE_SECONDS = 600


class _Idle(NamedTuple):
    #: A worker serves one client only, so that its caches say nothing about another's requests.
    credential: bytes
    timer: asyncio.TimerHandle


class Workers:
    """No process is started until a request needs one."""

    def __init__(self, facts: Facts, max_batch: int) -> None:
        self._starter = Starter(facts)
        self._quick, self._slow = Limiter(max(2, cpu_count() // 2)), Limiter(max(1, cpu_count() // 4))
        self._decoding = Limiter(max(2, cpu_count() // 2))
        self._alive = Limiter(max_batch + 16)
        self._idle: dict[RemoteWorker, _Idle] = {}

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[0].close()
        self._starter.close()

    @contextlib.asynccontextmanager
    async def plan(
        self, route: str, raw: bytes, credential: bytes = b"", fetched: Mapping[str, bytes] | None = None
    ) -> AsyncIterator[tuple[Plan | bytes, RemoteGrammar | None]]:
        """The worker is let go at the end of the block, or before it if there is no grammar."""
        most = _SLOW_SECONDS + _SLOW_SECONDS_PER_MIB * (len(raw) >> 20)
        for queue, seconds in ((self._quick, _QUICK_SECONDS), (self._slow, most)):
            async with contextlib.AsyncExitStack() as stack:
                async with queue.turn(len(raw)):
                    await stack.enter_async_context(self._alive.turn())
                    idle = self._take_idle(credential) if queue is self._quick else None
                    worker = idle or await self._start()
                    stack.callback(self._close_unless_idle, worker)
                    try:
                        answer = await worker.ask(Task(route, raw, seconds, fetched or {}))
                    except WorkerLost:
                        if idle:  # It may have died before it got this task.
                            continue
                        raise
                if answer is None:
                    continue
                for what in sorted(answer.ignored):
                    log_ignored(what)
                if isinstance(plan := answer.result, Exception):
                    raise plan
                assert not isinstance(plan, list)
                grammar = RemoteGrammar(worker, answer.mask) if answer.mask else None
                has_tools = isinstance(plan, Plan) and plan.param == "tools"
                wait = _AGENT_IDLE_SECONDS if has_tools else self._starter.idle_seconds
                stack.callback(self._keep_idle, worker, grammar, credential, wait)
                if grammar is None:
                    await stack.aclose()
                yield plan, grammar
                return
        raise ApiError(
            400,
            f"This request takes more than {most} s or {MEMORY_BYTES >> 30} GiB to prepare, or is nested too "
            "deeply. Send a simpler schema, or fewer messages.",
            code="too_complex",
        )

    async def decode(self, file: bytes, owner: bytes) -> Tiles:
        """A process decodes the pictures of one owner only, so a damaged one can harm nobody else."""

        async def ask(worker: RemoteWorker) -> Answer | None:
            try:
                if answer := await worker.ask(Decoding(file, _DECODING_SECONDS)):
                    self._keep_idle(worker, None, owner, self._starter.idle_seconds)
                return answer
            finally:
                self._close_unless_idle(worker)

        async with self._decoding.turn(len(file) >> 10):
            answer = None
            if idle := self._take_idle(owner):
                with contextlib.suppress(WorkerLost):  # It may have ended before it got this picture.
                    answer = await ask(idle)
            answer = answer or await ask(await self._start())
        if answer is None:
            limits = f"{_DECODING_SECONDS} s or {MEMORY_BYTES >> 30} GiB"
            raise RequestError(f"it is damaged, or takes more than {limits} to decode.")
        if isinstance(answer.result, Exception):
            raise answer.result
        assert isinstance(answer.result, list)
        return answer.result

    def _keep_idle(
        self, worker: RemoteWorker, grammar: RemoteGrammar | None, credential: bytes, seconds: float
    ) -> None:
        if grammar and not grammar.finish():
            return
        timer = asyncio.get_running_loop().call_later(seconds, self._dismiss, worker)
        self._idle[worker] = _Idle(credential, timer)
        if len(self._idle) > _MOST_IDLE:
            self._dismiss(min(self._idle, key=lambda each: self._idle[each].timer.when()))

    def _close_unless_idle(self, worker: RemoteWorker) -> None:
        if worker not in self._idle:
            worker.close()

    def _dismiss(self, worker: RemoteWorker) -> None:
        if idle := self._idle.pop(worker, None):
            idle.timer.cancel()
        worker.close()

    def _take_idle(self, credential: bytes) -> RemoteWorker | None:
        for worker, idle in reversed(list(self._idle.items())):
            if idle.credential != credential:
                continue
            if worker.is_alive():
                self._idle.pop(worker).timer.cancel()
                return worker
            self._dismiss(worker)
        return None

    async def _start(self) -> RemoteWorker:
        try:
            return RemoteWorker(*await self._starter.start())
        except OSError as error:
            raise ApiError(503, f"The server cannot start a process for this request: {error}.") from None
