"""Runs compiled code that may be damaged in a process of its own, so that a crash becomes an error."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from ..errors import TankError

T = TypeVar("T")


def run_apart(
    function: Callable[..., Iterable[T]], *arguments: Any, seconds: float | None = None
) -> tuple[list[T], str | None]:
    """Returns what `function(*arguments)` yields and, if it crashed or took more than `seconds`, the reason.

    A `TankError` is raised again here. `multiprocessing` is not used, since it would rerun a user's script.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory(prefix="tank-") as folder:
        command, call = [sys.executable, "-P", "-m", __name__, folder], pickle.dumps((function, arguments))
        try:
            done = subprocess.run(command, input=call, env=environment, capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return [], f"no end after {seconds:.0f} s"
        results = [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).iterdir())]
    if results and isinstance(results[-1], TankError):
        raise results[-1]
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][-200:]
    return results, (last_words or f"exit status {done.returncode}") if done.returncode else None


def _answer(folder: Path) -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        for number, result in enumerate(function(*arguments)):
            (folder / f"{number:09}").write_bytes(pickle.dumps(result))
    except TankError as error:
        (folder / "error").write_bytes(pickle.dumps(error))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
