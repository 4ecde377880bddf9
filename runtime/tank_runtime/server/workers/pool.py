"""The server's side of process.py: starting workers, and their grammars as the engine sees them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator

from ...errors import RequestError
from ...machine.hardware import cpu_count
from ..errors import ApiError
from ..requests.planning import Facts, Plan
from .limiter import Limiter
from .process import FAILED, FINISHED, LENGTH, MASK_SECONDS, MEMORY_BYTES, MOVE, Answer, Task, message

#: CPU time. A request that needs more than the first starts again in a queue where it holds up no quick one.
_QUICK_SECONDS, _SLOW_SECONDS, _SLOW_SECONDS_PER_MIB = 0.25, 5, 2
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
}  # Threads do not survive a fork.
#: A fork costs many times what a usual plan does, so a few workers that have finished wait for another task.
_MOST_IDLE, _IDLE_SECONDS = 16, 1


class Workers:
    """No process is started until a request needs one."""

    def __init__(self, facts: Facts, max_batch: int) -> None:
        self._facts = facts
        self._quick, self._slow = Limiter(max(2, cpu_count() // 2)), Limiter(max(1, cpu_count() // 4))
        self._alive = Limiter(max_batch + 16)
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._starting: asyncio.Future[None] | None = None
        self._idle: dict[socket.socket, asyncio.TimerHandle] = {}

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[0].close()
        self._end_parent()

    def _end_parent(self) -> None:
        if self._parent:
            process, control = self._parent
            control.close()
            process.kill()
            process.wait()
            self._parent = None

    @contextlib.asynccontextmanager
    async def plan(self, route: str, raw: bytes) -> AsyncIterator[tuple[Plan | bytes, RemoteGrammar | None]]:
        """The worker is let go at the end of the block, or before it if there is no grammar."""
        most = _SLOW_SECONDS + _SLOW_SECONDS_PER_MIB * (len(raw) >> 20)
        for limiter, seconds in ((self._quick, _QUICK_SECONDS), (self._slow, most)):
            async with contextlib.AsyncExitStack() as worker:
                async with limiter.turn(len(raw)):
                    await worker.enter_async_context(self._alive.turn())
                    idle = self._take_idle() if limiter is self._quick else None
                    channel = worker.enter_context(idle or await self._fork())
                    answer = await _ask(channel, Task(route, raw, seconds))
                if answer is None:
                    continue
                if isinstance(answer, Exception):
                    raise answer
                plan, mask = answer
                grammar = RemoteGrammar(channel, mask) if mask else None
                worker.callback(self._let_go, channel, grammar)
                if grammar is None:
                    await worker.aclose()
                yield plan, grammar
                return
        raise ApiError(
            400,
            f"This request takes more than {most} s or {MEMORY_BYTES >> 30} GiB to prepare, or is nested too "
            "deeply. Send a simpler schema, or fewer messages.",
            code="too_complex",
        )

    def _let_go(self, channel: socket.socket, grammar: RemoteGrammar | None) -> None:
        if (grammar is None or grammar.finish()) and len(self._idle) < _MOST_IDLE:
            (kept := socket.socket(fileno=channel.detach())).setblocking(False)
            self._idle[kept] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._dismiss, kept)

    def _dismiss(self, channel: socket.socket) -> None:
        self._idle.pop(channel, None)
        channel.close()

    def _take_idle(self) -> socket.socket | None:
        while self._idle:
            channel, timer = self._idle.popitem()
            timer.cancel()
            with contextlib.suppress(ConnectionError):
                try:
                    channel.recv(1)  # Returns only if the worker has gone.
                except BlockingIOError:
                    return channel
            channel.close()
        return None

    async def _fork(self) -> socket.socket:
        """The channel to a new worker."""
        if self._starting is None or (self._starting.done() and not self._can_fork()):
            self._starting = asyncio.ensure_future(asyncio.to_thread(self._start_parent))
        try:
            await asyncio.shield(self._starting)
            assert self._parent
            ours, theirs = socket.socketpair()
            with theirs, contextlib.ExitStack() as on_failure:
                on_failure.enter_context(ours).setblocking(False)
                socket.send_fds(self._parent[1], [b"."], [theirs.fileno()])
                on_failure.pop_all()
        except OSError as error:
            raise ApiError(503, f"The server cannot start a process for this request: {error}.") from None
        return ours

    def _can_fork(self) -> bool:
        return self._parent is not None and self._parent[0].poll() is None

    def _start_parent(self) -> None:
        self._end_parent()
        command = [sys.executable, "-P", "-c", f"from {__package__}.process import main; main()"]
        environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
        control, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, Ctrl-C does not reach it.
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
            )
        self._parent = process, control
        control.sendall(message(self._facts))
        if not control.recv(1):
            raise OSError(f"it ended with status {process.wait()}")
        control.setblocking(False)


async def _ask(channel: socket.socket, task: Task) -> Answer | None:
    """None if the worker died."""
    loop = asyncio.get_running_loop()

    async def read(size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (more := await loop.sock_recv(channel, min(size - len(data), 1 << 18))):
                raise ConnectionError
            data += more
        return data

    try:
        await loop.sock_sendall(channel, message(task))
        answer: Answer = pickle.loads(await read(*LENGTH.unpack(await read(LENGTH.size))))
    except ConnectionError:
        return None
    return answer


class RemoteGrammar:
    """The engine's thread uses it, and the event loop's may finish it at any time."""

    def __init__(self, channel: socket.socket, mask: bytes) -> None:
        self._channel, self._first_mask, self._lock = channel, mask, threading.Lock()
        self._readable = select.poll()
        self._readable.register(channel, select.POLLIN)
        #: For each sequence. Empty while the worker has its move.
        self.masks: list[bytes] = []
        self._received, self._failure = bytearray(), ""

    def start(self) -> _RemoteMatcher:
        self.masks.append(self._first_mask)
        return _RemoteMatcher(self, len(self.masks) - 1)

    def finish(self) -> bool:
        """Stops using the channel, and says whether the worker is free for another task."""
        with self._lock:  # A wait holds it for no longer than a step waits for masks.
            free, self._failure = all(self.masks) and not self._failure, "The request has ended."
            return free and self._send(FINISHED, 0)

    def move(self, number: int, token: int) -> None:
        with self._lock:
            self.masks[number] = b""
            if not self._failure:
                self._send(number, token)  # If the worker has gone, `wait` finds that.

    def _send(self, number: int, token: int) -> bool:
        try:
            return self._channel.send(MOVE.pack(number, token)) > 0
        except OSError:
            return False

    def wait(self, number: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with self._lock:
            while not (self.masks[number] or self._failure):
                if not self._readable.poll(max(0.0, deadline - time.monotonic()) * 1000):
                    return
                self._receive()
        if not self.masks[number]:
            raise RequestError(self._failure)

    def _receive(self) -> None:
        received, more = self._received, b""
        with contextlib.suppress(ConnectionError):
            received += (more := self._channel.recv(1 << 18))
        if not more:
            self._failure = (
                f"The schema cannot be enforced: a token takes more than {MASK_SECONDS} s or "
                f"{MEMORY_BYTES >> 30} GiB."
            )
        while len(received) >= MOVE.size:
            number, length = MOVE.unpack_from(received)
            end = MOVE.size + (length if number == FAILED else len(self._first_mask))
            if len(received) < end:
                break
            if number == FAILED:
                self._failure = received[MOVE.size : end].decode()
            else:
                self.masks[number] = bytes(received[MOVE.size : end])
            del received[:end]


class _RemoteMatcher:
    def __init__(self, grammar: RemoteGrammar, number: int) -> None:
        self._grammar, self._number = grammar, number

    @property
    def mask(self) -> bytes:
        return self._grammar.masks[self._number]

    def accept(self, token: int) -> None:
        self._grammar.move(self._number, token)

    def wait(self, seconds: float) -> None:
        self._grammar.wait(self._number, seconds)
