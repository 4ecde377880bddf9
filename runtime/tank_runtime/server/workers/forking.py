"""Starts workers on Linux, by forking a process that has only loaded and indexed the vocabulary.

That takes milliseconds, and the workers share the index. The system enforces their limits.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from ..requests.planning import Facts
from .process import AT_A_LIMIT, MEMORY_BYTES, STACK_BYTES, Worker, message, read_message

#: Threads do not survive a fork.
_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}


class Forker:
    """The server's side. It starts the parent of the workers, and again if that has died."""

    #: A fork costs many times what a usual plan does, so a worker that has finished waits this long.
    idle_seconds = 1

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._starting: asyncio.Future[None] | None = None

    async def start(self) -> tuple[socket.socket, socket.socket]:
        if self._starting is None or (self._starting.done() and not self._can_fork()):
            self._starting = asyncio.ensure_future(asyncio.to_thread(self._start_parent))
        await asyncio.shield(self._starting)
        assert self._parent
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            ours, theirs = [], []
            for _ in ("channel", "end"):
                near, far = socket.socketpair()
                ours.append(on_failure.enter_context(near))
                theirs.append(always.enter_context(far).fileno())
            socket.send_fds(self._parent[1], [b"."], theirs)
            on_failure.pop_all()
        return ours[0], ours[1]

    def close(self) -> None:
        if self._parent:
            process, control = self._parent
            control.close()
            process.kill()
            process.wait()
            self._parent = None

    def _can_fork(self) -> bool:
        return self._parent is not None and self._parent[0].poll() is None

    def _start_parent(self) -> None:
        self.close()
        command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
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


def _be_worker(worker: Worker, channel: socket.socket) -> None:
    """Returns as soon as the server hangs up."""
    own = psutil.Process()
    own.rlimit(psutil.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(psutil.AccessDenied, ValueError):  # There is a lower limit already.
        own.rlimit(psutil.RLIMIT_AS, (own.memory_info().vms + STACK_BYTES + MEMORY_BYTES,) * 2)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    worker.start(channel, lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds))
    hang_up = select.poll()
    hang_up.register(channel, select.POLLHUP)
    hang_up.poll()


class _Parent:
    """Forks workers, and reports how each ends."""

    def __init__(self, control: socket.socket, worker: Worker) -> None:
        self._control, self._worker = control, worker
        #: By process id, where to report each worker's end.
        self._exits: dict[int, socket.socket] = {}

    def run(self) -> None:
        """Returns when the server hangs up."""
        signals, signalled = socket.socketpair()
        signalled.setblocking(False)
        signal.set_wakeup_fd(signalled.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            if signals in select.select([self._control, signals], [], [])[0]:
                signals.recv(4096)
                self._report_exits()
            elif descriptors := socket.recv_fds(self._control, 1, 2)[1]:
                self._fork([socket.socket(fileno=each) for each in descriptors])
            else:
                return

    def _fork(self, sockets: list[socket.socket]) -> None:
        try:
            channel, exit_socket = sockets
            pid = os.fork()
        except (OSError, ValueError):  # There are too few processes or descriptors, and the server sees that.
            for each in sockets:
                each.close()
            return
        if pid == 0:
            try:
                for each in [self._control, exit_socket, *self._exits.values()]:
                    os.close(each.detach())
                _be_worker(self._worker, channel)
            finally:
                os._exit(0)
        channel.close()
        self._exits[pid] = exit_socket

    def _report_exits(self) -> None:
        # A worker ends so at its limits on memory, CPU time and stack.
        limits = (0, signal.SIGABRT, signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS)
        while self._exits and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with self._exits.pop(ended[0]) as exit_socket, contextlib.suppress(OSError):
                if -os.waitstatus_to_exitcode(ended[1]) in limits:
                    exit_socket.send(AT_A_LIMIT)


def main() -> None:
    """Standard input is a socket. It gives the `Facts`, and then two sockets for each worker to start."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The server may have requests to finish.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with socket.socket(fileno=0) as control, contextlib.suppress(ConnectionError):
        worker = Worker(read_message(control.makefile("rb")))
        gc.freeze()  # A collection would copy every page.
        control.sendall(b".")
        _Parent(control, worker).run()
