"""The processes that plan heavy requests, decode their pictures and compute their grammars' masks.

llguidance and the tokenizer cannot be interrupted, and a schema can make llguidance overflow its stack or
take any amount of time and memory, as a picture can make Pillow. So each such request has a process, which
is limited and may die. It is forked from one that has only loaded and indexed the vocabulary, which takes
milliseconds.

A worker reads a `Task` and answers with an `Answer`, each as a `message`. It then answers each `MOVE` with
the same header and the next mask, or with a header of `FAILED` and the length of the text that follows.
After a `MOVE` of `FINISHED`, or a plan with no grammar, it may take another task. When it dies, its parent
sends its `EXIT_CODE` on a second socket.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import RequestError, TankError
from ...text.grammars.matcher import Matcher
from .. import routes
from ..errors import ApiError
from ..requests import fields
from ..requests.planning import Facts, Plan, Planner

Tiles = list[NDArray[np.uint8]]
LENGTH = struct.Struct("=Q")
#: A move is a sequence's number and its new token.
MOVE, FAILED, FINISHED = struct.Struct("=ii"), -1, -2
#: It is negative for a signal.
EXIT_CODE = struct.Struct("=i")
MEMORY_BYTES, MASK_SECONDS = 2 << 30, 1
_STACK_BYTES = 256 << 20
#: A worker that has grown by this much takes no other task.
_GROWTH_BYTES = 64 << 20
#: A worker yields the CPU to the engine, and all the more once a mask has taken this long.
_NICENESS, _SLOW_MASK_SECONDS = 5, 0.05


class Task(NamedTuple):
    route: str
    raw: bytes
    #: The worker dies after this much CPU time.
    seconds: float
    #: The files at the URLs of the request's pictures.
    fetched: Mapping[str, bytes]


class Decoding(NamedTuple):
    """Asks for the tiles of a picture."""

    file: bytes
    seconds: float


class Answer(NamedTuple):
    #: The plan, or a whole reply that needs no model, or why there is neither.
    result: Plan | bytes | Tiles | Exception
    #: The grammar's first mask, if there is a grammar.
    mask: bytes
    #: What the worker has ignored in requests, for the server's log.
    ignored: set[str]


def message(value: Any) -> bytes:
    data = pickle.dumps(value)
    return LENGTH.pack(len(data)) + data


def _answer(result: Plan | bytes | Tiles | Exception, mask: bytes = b"") -> bytes:
    return message(Answer(result, mask, fields.ignored))


def _read_message(file: BinaryIO) -> Any:
    return pickle.loads(file.read(*LENGTH.unpack(file.read(LENGTH.size))))


class _Worker:
    """The parent makes one, and each fork has a copy."""

    def __init__(self, facts: Facts) -> None:
        self._planner = Planner(facts, one_credential=True)
        self._planner.warm_up()

    def work(self, channel: socket.socket) -> None:
        file, most, niceness = channel.makefile("rb"), _size("resident") + _GROWTH_BYTES, os.nice(0)
        while _size("resident") < most and os.nice(0) == niceness:
            self._do(_read_message(file), channel, file)

    def _do(self, task: Task | Decoding, channel: socket.socket, file: BinaryIO) -> None:
        signal.setitimer(signal.ITIMER_PROF, task.seconds)
        try:
            if isinstance(task, Decoding):
                return channel.sendall(_answer(self._planner.prompter.pictures.processor.tiles(task.file)))
            planner = self._planner.with_files(task.fetched) if task.fetched else self._planner
            plan = routes.plan(planner, task.route, task.raw)
            assert plan
            grammar = self._compile(plan) if isinstance(plan, Plan) and plan.reading.lark else None
        except TankError as error:
            return channel.sendall(_answer(error))
        except MemoryError:
            raise
        except Exception:
            return channel.sendall(_answer(RuntimeError(traceback.format_exc())))
        channel.sendall(_answer(plan, grammar.mask if grammar else b""))
        if grammar:
            _answer_moves(channel, file, grammar)

    def _compile(self, plan: Plan) -> Matcher:
        lark, plan.reading.lark = plan.reading.lark, ""
        try:
            return self._planner.prompter.grammars.compile(lark, plan.body.stops, plan.reading.budget)
        except RequestError as error:
            raise ApiError(400, str(error), plan.param) from None


def _answer_moves(channel: socket.socket, file: BinaryIO, grammar: Matcher) -> None:
    matchers: dict[int, Matcher] = defaultdict(grammar.start)
    while move := file.read(MOVE.size):
        (number, token), start = MOVE.unpack(move), time.process_time()
        if number == FINISHED:
            return
        signal.setitimer(signal.ITIMER_PROF, MASK_SECONDS)
        try:
            matchers[number].accept(token)
        except RequestError as error:
            channel.sendall(MOVE.pack(FAILED, len(text := str(error).encode())) + text)
            raise  # More moves may be on their way, so no task can follow.
        channel.sendall(move + matchers[number].mask)
        if time.process_time() - start > _SLOW_MASK_SECONDS:
            os.nice(_NICENESS)


def _size(kind: Literal["virtual", "resident"]) -> int:
    """Returns the size of this process in bytes, or 0 where the system does not say."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[kind == "resident"]) * resource.getpagesize()
    except OSError:
        return 0


def _be_worker(worker: _Worker, channel: socket.socket) -> None:
    """Returns when the work is done, or as soon as the server hangs up."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if size := _size("virtual"):
        with contextlib.suppress(ValueError):  # There is a lower limit already.
            resource.setrlimit(resource.RLIMIT_AS, (size + _STACK_BYTES + MEMORY_BYTES,) * 2)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")

    def work() -> None:
        try:
            worker.work(channel)
        finally:
            os._exit(0)

    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=work, name="tank-worker").start()
    hang_up = select.poll()
    hang_up.register(channel, select.POLLHUP)
    hang_up.poll()


class _Parent:
    """Forks workers, and reports how each ends."""

    def __init__(self, control: socket.socket, worker: _Worker) -> None:
        self._control, self._worker = control, worker
        #: By process id, where to send each worker's exit code.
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
        while self._exits and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with self._exits.pop(ended[0]) as exit_socket, contextlib.suppress(OSError):
                exit_socket.send(EXIT_CODE.pack(os.waitstatus_to_exitcode(ended[1])))


def main() -> None:
    """Standard input is a socket. It gives the `Facts`, and then two sockets for each worker to start."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The server may have requests to finish.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with socket.socket(fileno=0) as control, contextlib.suppress(ConnectionError):
        worker = _Worker(_read_message(control.makefile("rb")))
        gc.freeze()  # A collection would copy every page.
        control.sendall(b".")
        _Parent(control, worker).run()
