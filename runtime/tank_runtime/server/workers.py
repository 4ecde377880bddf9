"""The server's side of worker.py: starting workers, and their grammars as the engine sees them."""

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

from ..errors import RequestError
from ..hardware import cpu_count
from .errors import ApiError
from .lanes import Lane
from .planning import Facts, Plan
from .worker import FAILED, LENGTH, MASK_SECONDS, MEMORY_BYTES, MOVE, Answer, Task, message

#: CPU time. A request that needs more than the first starts again in a lane where it holds up no quick one.
_QUICK_SECONDS, _SLOW_SECONDS, _SLOW_SECONDS_PER_MIB = 0.25, 5, 2
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
}  # Threads do not survive a fork.


class Workers:
    """No process is started until a request needs one."""

    def __init__(self, facts: Facts, max_batch: int) -> None:
        self._facts = facts
        self._quick, self._slow = Lane(max(2, cpu_count() // 2)), Lane(max(1, cpu_count() // 4))
        self._alive = Lane(max_batch + 16)
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._starting: asyncio.Future[None] | None = None

    def close(self) -> None:
        if self._parent:
            process, control = self._parent
            control.close()
            process.kill()
            process.wait()
            self._parent = None

    @contextlib.asynccontextmanager
    async def plan(self, chat: bool, raw: bytes) -> AsyncIterator[tuple[Plan, RemoteGrammar | None]]:
        """The worker ends with the block, or before it if there is no grammar."""
        most = _SLOW_SECONDS + _SLOW_SECONDS_PER_MIB * (len(raw) >> 20)
        for lane, seconds in ((self._quick, _QUICK_SECONDS), (self._slow, most)):
            async with contextlib.AsyncExitStack() as worker:
                async with lane.turn(len(raw)):
                    await worker.enter_async_context(self._alive.turn())
                    channel = worker.enter_context(await self._fork())
                    answer = await _ask(channel, Task(chat, raw, seconds))
                if answer is None:
                    continue
                if isinstance(answer, Exception):
                    raise answer
                plan, mask = answer
                if not mask:
                    await worker.aclose()
                grammar = (
                    worker.enter_context(contextlib.closing(RemoteGrammar(channel, mask))) if mask else None
                )
                yield plan, grammar
                return
        raise ApiError(
            400,
            f"This request takes more than {most} s or {MEMORY_BYTES >> 30} GiB to prepare, or is nested too "
            "deeply. Send a simpler schema, or fewer messages.",
            code="too_complex",
        )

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
        self.close()
        command = [sys.executable, "-P", "-c", f"from {__package__}.worker import main; main()"]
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
    """The engine's thread uses it, and the event loop's may close it at any time."""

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

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # Ends a wait that holds the lock.
        with self._lock:
            self._failure = "The request has ended."
            self._channel.close()

    def move(self, number: int, token: int) -> None:
        self.masks[number] = b""
        with self._lock, contextlib.suppress(OSError):  # `wait` finds the cause.
            self._channel.send(MOVE.pack(number, token))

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
