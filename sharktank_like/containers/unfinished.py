"""Recognizes an unfinished download in a file that has no checksums.

Many downloaders give a file its full size first, so what has not arrived reads as zeros. Real models have
zeros too: whole matrices, pruned rows, padding. But theirs follow the rows and the tensors, and a download's
begin and end wherever a chunk does.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tank_runtime.errors import SourceError

_READ_BYTES = 1 << 18
#: No downloader leaves a smaller gap.
_LEAST_HOLE_BYTES = 1024
#: A tensor may end in fewer zeros than this by chance.
_LEAST_TAIL_BYTES = 128
#: These tensors are often all zeros.
_OFTEN_ZERO = re.compile("bias|zero|g_idx")
#: No model works if one of these is all zeros.
_NEVER_ZERO = re.compile(r"(^|\.)(lm_head|embed_tokens|token_embd)\.weight|^output\.weight")


class Extent(NamedTuple):
    """Where a tensor lies in its file."""

    name: str
    shape: tuple[int, ...]
    start: int
    end: int


def refuse_zero_tail(path: Path, extents: Sequence[Extent]) -> None:
    """Refuses a file whose final zeros take in more than a model would have set to zero."""
    if not extents:
        return
    first_zero = _start_of_final_zeros(path, max(extent.end for extent in extents))
    reached = [
        extent
        for extent in sorted(extents, key=lambda extent: extent.start)
        if extent.end - max(extent.start, first_zero) >= _LEAST_TAIL_BYTES
        and not _OFTEN_ZERO.search(extent.name)
    ]
    matrices = [extent for extent in reached if len(extent.shape) > 1]
    norms = [extent for extent in reached if len(extent.shape) == 1 and "norm" in extent.name]
    spans_tensors = bool(matrices) and len(matrices) + len(norms) > 1
    cuts_a_norm = any(norm.start < first_zero for norm in norms)
    blanks_a_table = any(each.start >= first_zero and _NEVER_ZERO.search(each.name) for each in matrices)
    if spans_tensors or cuts_a_norm or blanks_a_table:
        raise _unfinished(path, f"it holds only zeros from {reached[0].name} to its end")


def refuse_holes(path: Path, name: str, data: memoryview, shape: Sequence[int], itemsize: int) -> None:
    """Refuses a matrix in which a run of zeros cuts a row in two. `data` holds the tensor's bytes."""
    if len(shape) < 2 or not data.nbytes or _OFTEN_ZERO.search(name):
        return
    # Some formats end their shapes with a block's few bytes, which are not yet a row.
    count = math.prod(shape[: min(len(shape) - 1, 2)])
    rows = np.frombuffer(data, f"u{itemsize}").reshape(count, -1)
    # A few columns rule out nearly every row, without a pass over the whole matrix.
    is_zero = rows[:, :: max(1, rows.shape[1] // 4)].max(1) == 0
    for start, stop in _runs(is_zero):
        is_zero[start:stop] = rows[start:stop].max(1) == 0
    for start, stop in _runs(is_zero):
        if stop - start < 2 or rows[start:stop].nbytes < _LEAST_HOLE_BYTES:
            continue
        begins_in_a_row = start >= 2 and _is_cut_short(rows[start - 1], rows[start - 2])
        ends_in_a_row = stop + 2 <= count and _is_cut_short(rows[stop, ::-1], rows[stop + 1, ::-1])
        if begins_in_a_row or ends_in_a_row:
            raise _unfinished(path, f"{name} has a gap of zeros that cuts through a row")


def _runs(flags: np.ndarray) -> np.ndarray:
    """Returns the start and the stop of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _is_cut_short(row: np.ndarray, neighbour: np.ndarray) -> bool:
    """Is `row` dense up to a point and zero from there on, in columns that its neighbour uses?"""
    used = np.flatnonzero(row)
    if len(used) < 4 or len(used) < 0.9 * (used[-1] + 1):
        return False
    return int(np.count_nonzero(neighbour[used[-1] + 1 :])) >= max(6, len(row) // 64)


def _start_of_final_zeros(path: Path, end: int) -> int:
    with path.open("rb") as file:
        while end > 0:
            start = file.seek(max(0, end - _READ_BYTES))
            if (chunk := file.read(end - start)) != bytes(len(chunk)):
                return start + len(chunk.rstrip(b"\0"))
            end = start
    return 0


def _unfinished(path: Path, problem: str) -> SourceError:
    return SourceError(f"{path} is an unfinished download or is damaged: {problem}. Download it again.")
