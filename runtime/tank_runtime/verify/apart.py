"""Runs code that may be damaged in a process of its own, so that a crash becomes an error."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from ..errors import BundleError, TankError

T = TypeVar("T")


def run_apart(what: str, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`. If that crashes or takes more than `seconds`, the error blames `what`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(theirs, function, arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        result = ours.recv() if ours.poll(seconds) else RuntimeError(f"no end after {seconds:.0f} s")
    except EOFError:
        result = RuntimeError("it crashes")
    finally:
        process.kill()
        process.join()
        ours.close()
    if isinstance(result, TankError):
        raise result
    if isinstance(result, RuntimeError):
        raise BundleError(f"{what} was changed after the build and cannot run ({result}). Build it again.")
    return result


def _answer(connection: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        connection.send(function(*arguments))
    except TankError as error:
        connection.send(error)
    except Exception as error:  # IREE maps its statuses to several of Python's types.
        connection.send(RuntimeError(str(error).strip().partition("\n")[0][-200:]))
