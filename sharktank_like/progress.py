"""Progress on standard error. Quick work shows nothing, and slow work is never silent for long."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

#: A stage is first shown after this many seconds, and a log gets a line this often.
_QUIET = 5.0
#: Only the innermost piece of work reports.
_open: list[threading.Event] = []
#: This is when anything was last shown, or else when the outermost work began.
_shown = 0.0
_bars: list[tqdm] = []


@contextlib.contextmanager
def progress(title: str, total: int, unit: str, done: Callable[[], int] | None = None) -> Iterator[tqdm]:
    """Gives a bar that appears once the work has taken a second. In a log it is redrawn only now and then.

    Work that cannot update the bar itself, such as another program's, passes a function that counts `done`.
    """
    interval = 0.2 if sys.stderr.isatty() else _QUIET
    # Work comes in bursts, such as a layer's calibration, so only the overall rate predicts the end.
    timing = {"delay": 1, "mininterval": interval, "miniters": 0, "smoothing": 0}
    bar = tqdm(desc=title, total=total, unit=unit, unit_scale=unit == "B", **timing)
    _bars.append(bar)
    try:
        with bar, _ticking(lambda: bar.update(done() - bar.n if done else 0)):
            yield bar
            bar.n = total if done else bar.n
    finally:
        _bars.pop()


@contextlib.contextmanager
def activity(title: str) -> Iterator[None]:
    """Names what the innermost bar is waiting for. Without a bar it is a stage of its own."""
    if not _bars:
        with stage(title):
            yield
        return
    bar, before = _bars[-1], _bars[-1].desc
    bar.desc = title
    try:
        yield
    finally:
        bar.desc = before


@contextlib.contextmanager
def stage(title: str, has_bar: bool = False) -> Iterator[None]:
    """Reports work of unknown length. `has_bar` says that a library draws its own bar on a terminal."""
    stream, start, drawn = sys.stderr, time.monotonic(), False
    terminal = stream.isatty()

    def show() -> bool:
        nonlocal drawn
        if (terminal and has_bar) or (time.monotonic() - _shown < _QUIET and not drawn):
            return False
        line, drawn = f"{title}: {time.monotonic() - start:.0f} s", terminal
        print(f"\r{line}\x1b[K\r" if terminal else f"{line}\n", end="", file=stream, flush=True)
        return True

    try:
        with _ticking(show):
            yield
    finally:
        if drawn:
            print("\x1b[K", end="", file=stream, flush=True)


@contextlib.contextmanager
def _ticking(show: Callable[[], object]) -> Iterator[None]:
    """Calls `show` from another thread. It returns whether it wrote anything."""
    global _shown
    done, _shown = threading.Event(), _shown if _open else time.monotonic()

    def tick() -> None:
        global _shown
        with contextlib.suppress(OSError, ValueError):  # Standard error was closed.
            while not done.wait(_QUIET / 10):
                if _open[-1] is done and show():
                    _shown = time.monotonic()

    thread = threading.Thread(target=tick, daemon=True)
    _open.append(done)
    try:
        thread.start()
        yield
    finally:
        done.set()
        thread.join()
        _open.remove(done)
