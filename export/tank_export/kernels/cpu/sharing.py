"""Launches whose tiles the workers share out among themselves, as sharing.h describes."""

from __future__ import annotations

from typing import Any

from ..index import Size, smaller
from ..recorder import MOST_WORKERS, Recorder


class SharedGrid:
    """The launch before it must take `clearing` among its arguments, and write "counters"."""

    def __init__(self, r: Recorder, columns: Size, rows: Size) -> None:
        self._recorder, self._tiles = r, {"tiles_x": columns, "tiles_y": rows}
        self._workers = smaller(smaller(r.workers(), MOST_WORKERS), columns * rows)
        self.clearing = {"counters": r.scratch("i32", 1 + MOST_WORKERS, 32), "workers": self._workers}

    def launch(self, source: str, **args: Any) -> None:
        """The kernel sees each tile as a workgroup of its own."""
        writes = ("out", "counters")
        self._recorder.launch(source, [self._workers], writes, **args, **self.clearing, **self._tiles)
