"""One worker as the server sees it, and its grammar as the engine sees it."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import socket
import threading
import time

from ...errors import RequestError
from ..errors import ApiError
from .process import (
    AT_A_LIMIT,
    FAILED,
    FINISHED,
    LENGTH,
    MASK_SECONDS,
    MEMORY_BYTES,
    MOVE,
    Answer,
    Decoding,
    Task,
    message,
)
from .waiting import is_readable


class WorkerLost(ApiError, RequestError):
    """It is a `RequestError` so that the engine ends only the sequences that used the worker."""

    def __init__(self) -> None:
        text = "The process that worked on this request was killed. Send the request again."
        super().__init__(503, text, code="worker_lost")

    def __reduce__(self) -> tuple[type[WorkerLost], tuple[()]]:
        return WorkerLost, ()


class RemoteWorker:
    def __init__(self, channel: socket.socket, exit_socket: socket.socket) -> None:
        self.channel, self.exit_socket = channel, exit_socket
        channel.setblocking(False)
        exit_socket.setblocking(False)

    def close(self) -> None:
        """The worker ends when it sees this."""
        self.channel.close()
        self.exit_socket.close()

    def is_alive(self) -> bool:
        """This holds only for a worker that has no task."""
        try:
            self.channel.recv(1)
        except BlockingIOError:
            return True
        except ConnectionError:
            pass
        return False

    async def ask(self, task: Task | Decoding) -> Answer | None:
        """Returns None if the task was too much for the worker. Raises `WorkerLost` if it was killed."""
        loop = asyncio.get_running_loop()
        try:
            await loop.sock_sendall(self.channel, message(task))
            answer: Answer = pickle.loads(await self._read(*LENGTH.unpack(await self._read(LENGTH.size))))
        except ConnectionError:
            if await loop.sock_recv(self.exit_socket, 1) == AT_A_LIMIT:
                return None
            raise WorkerLost from None
        return answer

    async def _read(self, size: int) -> bytearray:
        loop, data = asyncio.get_running_loop(), bytearray()
        while len(data) < size:
            if not (more := await loop.sock_recv(self.channel, min(size - len(data), 1 << 18))):
                raise ConnectionError
            data += more
        return data


class RemoteGrammar:
    """The engine's thread uses it, and the event loop's may finish it at any time."""

    def __init__(self, worker: RemoteWorker, mask: bytes) -> None:
        self._channel, self._exit_socket = worker.channel, worker.exit_socket
        self._first_mask, self._lock = mask, threading.Lock()
        #: Each sequence's mask. It is empty while the worker has that sequence's move.
        self.masks: list[bytes] = []
        self._received, self._worker_ended = bytearray(), False
        self._failure: RequestError | None = None

    def start(self) -> _RemoteMatcher:
        self.masks.append(self._first_mask)
        return _RemoteMatcher(self, len(self.masks) - 1)

    def finish(self) -> bool:
        """Stops using the channel, and says whether the worker is free for another task."""
        with self._lock:  # A wait holds it for no longer than a step waits for masks.
            free = all(self.masks) and not self._failure
            self._failure = RequestError("The request has ended.")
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
                source = self._exit_socket if self._worker_ended else self._channel
                if not is_readable(source, deadline - time.monotonic()):
                    return
                if self._worker_ended:
                    self._receive_end()
                else:
                    self._receive_masks()
        if self._failure and not self.masks[number]:
            raise self._failure

    def _receive_end(self) -> None:
        self._failure = WorkerLost()
        if self._exit_socket.recv(1) == AT_A_LIMIT:
            limits = f"{MASK_SECONDS} s or {MEMORY_BYTES >> 30} GiB"
            self._failure = RequestError(f"The schema cannot be enforced: a token takes more than {limits}.")

    def _receive_masks(self) -> None:
        received, more = self._received, b""
        with contextlib.suppress(ConnectionError):
            received += (more := self._channel.recv(1 << 18))
        if not more:
            self._worker_ended = True
        while len(received) >= MOVE.size:
            number, length = MOVE.unpack_from(received)
            end = MOVE.size + (length if number == FAILED else len(self._first_mask))
            if len(received) < end:
                break
            if number == FAILED:
                self._failure = RequestError(received[MOVE.size : end].decode())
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
