"""Output that appears whole or not at all.

Work happens in a hidden scratch folder beside the output. If a power cut leaves that folder behind, the next
process that writes there removes it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from tank_runtime.bundle.file_names import MANIFEST
from tank_runtime.errors import OptionError

from .scratch import PRECIOUS, scratch_folder

_PREFIX = ".tank-partial-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which becomes `path` if the block succeeds."""
    with reporting_errors(path):
        target = Path(os.path.realpath(path))
        with _workspace(target.parent) as fresh:
            yield fresh / path.name
            if target.exists():
                shutil.copymode(target, fresh / path.name)
            (fresh / path.name).replace(target)


@contextlib.contextmanager
def new_folder(path: Path, superseded: Collection[str] = ()) -> Iterator[Path]:
    """Yields an empty folder, whose files replace those of `path` together if the block succeeds.

    What else `path` holds stays, except for the names in `superseded`.
    """
    with reporting_errors(path):
        target = Path(os.path.realpath(path))
        in_place = target.is_dir() and not _movable(target)
        with _workspace(target if in_place else target.parent) as fresh:
            yield fresh
            if in_place:
                _move_files(fresh, target, superseded)
            else:
                _swap_folders(fresh, target, superseded)


def contents(folder: Path) -> list[Path]:
    """Lists what a folder holds, without tank's unfinished work."""
    return [path for path in folder.iterdir() if not path.name.startswith(_PREFIX)]


def require_space(folder: Path, size: int, output: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise OptionError(f"{output} needs {size / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free.")


def sweep(folder: Path) -> None:
    """Removes the workspaces of processes that are gone. A live one locks its own before it makes `new`."""
    for workspace in folder.glob(_PREFIX + "*"):
        with contextlib.suppress(OSError):
            if (workspace / "new").exists() and not (workspace / PRECIOUS).exists():
                with FileLock(workspace / "lock", timeout=0):
                    shutil.rmtree(workspace, ignore_errors=True)


@contextlib.contextmanager
def _workspace(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    sweep(parent)
    with _exit_on_terminate(), scratch_folder(_PREFIX, parent) as workspace, FileLock(workspace / "lock"):
        (workspace / "new").mkdir()
        yield workspace / "new"


def _movable(folder: Path) -> bool:
    """A mount point cannot be renamed, and replacing the working directory would strand the user's shell."""
    has_mount = any(os.path.ismount(below) for below, _, _ in os.walk(folder))
    stuck = has_mount or Path.cwd().is_relative_to(folder)
    return not stuck and os.access(folder.parent, os.W_OK)


def _move_files(fresh: Path, target: Path, superseded: Collection[str]) -> None:
    names = sorted((path.name for path in fresh.iterdir()), key=lambda name: name == MANIFEST)
    with _uninterrupted():
        for name in names:
            (fresh / name).replace(target / name)
        for name in set(superseded) - set(names):
            (target / name).unlink(missing_ok=True)


def _swap_folders(fresh: Path, target: Path, superseded: Collection[str]) -> None:
    if not target.exists():
        fresh.rename(target)
        return
    for kept in contents(target):
        if kept.name not in superseded and not (fresh / kept.name).exists():
            if kept.is_dir() and not kept.is_symlink():
                shutil.copytree(kept, fresh / kept.name, symlinks=True, copy_function=_link)
            else:
                _link(kept, fresh / kept.name)
    shutil.copymode(target, fresh)
    if not _exchange(fresh, target):
        with _uninterrupted():
            old = target.rename(fresh.with_name(PRECIOUS))
            try:
                fresh.rename(target)
            except OSError:
                old.rename(target)
                raise
            old.rename(old.with_name("old"))


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and not rename(
        _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    )


def _link(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, destination, follow_symlinks=False)


@contextlib.contextmanager
def reporting_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        detail = f" ({error.filename})" if error.filename and _PREFIX not in str(error.filename) else ""
        raise OptionError(f"Cannot write {path}: {error.strerror or error}{detail}.") from error


@contextlib.contextmanager
def _exit_on_terminate() -> Iterator[None]:
    """Lets SIGTERM unwind the stack, as Ctrl-C does, unless the program has a handler of its own."""
    default = [signal.SIGTERM] if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL else []
    with _handling(default, lambda number, _: sys.exit(128 + number)):
        yield


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    held: list[int] = []
    with _handling([signal.SIGINT, signal.SIGTERM], lambda number, _: held.append(number)):
        yield
    for number in held:
        signal.raise_signal(number)


@contextlib.contextmanager
def _handling(signals: list[signal.Signals], handler: Callable[[int, Any], Any]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in signals if on_main_thread}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
