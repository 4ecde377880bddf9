"""The processes that plan heavy requests, decode their pictures and compute their grammars' masks.

llguidance and the tokenizer cannot be interrupted, and a schema can make llguidance overflow its stack or
take any amount of time and memory, as a picture can make Pillow. So each such request has a process, which
is limited and may die. It is started by forking.py or by spawning.py.

A worker reads a `Task` and answers with an `Answer`, each as a `message`. It then answers each `MOVE` with
the same header and the next mask, or with a header of `FAILED` and the length of the text that follows.
After a `MOVE` of `FINISHED`, or a plan with no grammar, it may take another task. When it dies, a second
socket closes, after an `AT_A_LIMIT` unless it was killed from outside.
"""

from __future__ import annotations

import os
import pickle
import socket
import struct
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import psutil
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
AT_A_LIMIT = b"!"
MEMORY_BYTES, MASK_SECONDS = 2 << 30, 1
#: Windows gives a thread less than 256 MiB.
STACK_BYTES = 255 << 20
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


def read_message(file: BinaryIO) -> Any:
    return pickle.loads(file.read(*LENGTH.unpack(file.read(LENGTH.size))))


class Worker:
    def __init__(self, facts: Facts) -> None:
        self._planner, self._was_slow = Planner(facts, one_credential=True), False
        self._planner.warm_up()

    def start(self, channel: socket.socket, allow: Callable[[float], object]) -> None:
        """Works in a thread that ends the process. `allow` sets the CPU time after which that is to die."""
        self._allow = allow
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        _yield_cpu()
        threading.stack_size(STACK_BYTES)
        threading.Thread(target=self._work, args=(channel,), name="tank-worker").start()

    def _work(self, channel: socket.socket) -> None:
        try:
            own, file = psutil.Process(), channel.makefile("rb")
            most = own.memory_info().rss + _GROWTH_BYTES
            while own.memory_info().rss < most and not self._was_slow:
                self._do(read_message(file), channel, file)
        finally:
            os._exit(0)

    def _do(self, task: Task | Decoding, channel: socket.socket, file: BinaryIO) -> None:
        self._allow(task.seconds)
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
            self._answer_moves(channel, file, grammar)

    def _compile(self, plan: Plan) -> Matcher:
        lark, plan.reading.lark = plan.reading.lark, ""
        try:
            return self._planner.prompter.grammars.compile(lark, plan.body.stops, plan.reading.budget)
        except RequestError as error:
            raise ApiError(400, str(error), plan.param) from None

    def _answer_moves(self, channel: socket.socket, file: BinaryIO, grammar: Matcher) -> None:
        matchers: dict[int, Matcher] = defaultdict(grammar.start)
        while move := file.read(MOVE.size):
            (number, token), start = MOVE.unpack(move), time.process_time()
            if number == FINISHED:
                return
            self._allow(MASK_SECONDS)
            try:
                matchers[number].accept(token)
            except RequestError as error:
                channel.sendall(MOVE.pack(FAILED, len(text := str(error).encode())) + text)
                raise  # More moves may be on their way, so no task can follow.
            channel.sendall(move + matchers[number].mask)
            if time.process_time() - start > _SLOW_MASK_SECONDS:
                self._was_slow = True
                _yield_cpu()


def _yield_cpu() -> None:
    if sys.platform == "win32":
        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(_NICENESS)
