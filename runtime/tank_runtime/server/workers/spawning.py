"""Starts workers where a process cannot fork safely, as on macOS and Windows.

Each worker is a new interpreter that indexes the vocabulary itself, which takes seconds. So one is always
started ahead of its use. Those systems do not enforce limits, so a thread of the server watches each worker.
"""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import os
import signal
import socket
import threading
import time
from ctypes import c_double
from multiprocessing.process import BaseProcess

import psutil

from ..requests.planning import Facts
from .process import AT_A_LIMIT, MEMORY_BYTES, Worker
from .waiting import is_readable

_CHECK_SECONDS = 0.05
#: The exit codes of a process that was killed from outside, on POSIX and on Windows.
_KILLED = (-9, -15, 1, 15)


class Spawner:
    #: A worker that has finished waits this long for another task.
    idle_seconds = 600

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._spare: asyncio.Future[tuple[socket.socket, socket.socket]] | None = None
        self._closed = threading.Event()

    async def start(self) -> tuple[socket.socket, socket.socket]:
        loop = asyncio.get_running_loop()
        mine = self._spare or loop.run_in_executor(None, self._spawn)
        self._spare = loop.run_in_executor(None, self._spawn)
        try:
            return await asyncio.shield(mine)
        except asyncio.CancelledError:
            mine.add_done_callback(_hang_up)
            raise

    def close(self) -> None:
        self._closed.set()
        if self._spare and self._spare.done():
            _hang_up(self._spare)
        self._spare = None

    def _spawn(self) -> tuple[socket.socket, socket.socket]:
        """Returns once the worker is ready."""
        context = multiprocessing.get_context("spawn")
        deadline = context.RawValue(c_double, float("inf"))
        with contextlib.ExitStack() as on_failure:
            (channel, theirs), (end, report) = (
                [on_failure.enter_context(each) for each in socket.socketpair()] for _ in range(2)
            )
            process = context.Process(target=_be_worker, args=(self._facts, theirs, deadline), daemon=True)
            process.start()
            on_failure.callback(process.kill)
            # Windows lends the socket to the worker, so it stays open here until the worker has it.
            while not is_readable(channel, _CHECK_SECONDS):
                if not process.is_alive() or self._closed.is_set():
                    raise OSError(f"it ended with status {process.exitcode}")
            channel.recv(1)
            theirs.close()
            threading.Thread(target=self._watch, args=(process, deadline, report), daemon=True).start()
            on_failure.pop_all()
        return channel, end

    def _watch(self, process: BaseProcess, deadline: c_double, report: socket.socket) -> None:
        """Ends the worker at a limit, or when the server hangs up, and reports how it ended."""
        at_a_limit = False
        with report, contextlib.suppress(OSError):
            with contextlib.suppress(psutil.NoSuchProcess):
                watched = psutil.Process(process.pid)
                most = watched.memory_info().rss + MEMORY_BYTES
                while process.is_alive() and not (at_a_limit or self._closed.is_set()):
                    if is_readable(report, _CHECK_SECONDS):
                        break
                    used = sum(watched.cpu_times()[:2])
                    at_a_limit = used > deadline.value or watched.memory_info().rss > most
            process.kill()
            process.join()
            if at_a_limit or process.exitcode not in _KILLED:
                report.send(AT_A_LIMIT)


def _hang_up(worker: asyncio.Future[tuple[socket.socket, socket.socket]]) -> None:
    for each in () if worker.exception() else worker.result():
        each.close()


def _be_worker(facts: Facts, channel: socket.socket, deadline: c_double) -> None:
    """The process ends with the work, or with the server."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server may have requests to finish.
    worker = Worker(facts)
    channel.sendall(b".")
    worker.start(channel, lambda seconds: setattr(deadline, "value", time.process_time() + seconds))
    server = multiprocessing.parent_process()
    assert server
    server.join()
    os._exit(0)
