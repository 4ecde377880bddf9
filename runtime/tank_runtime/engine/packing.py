"""A schedule as the arrays of one step.

The device may wait while this runs. Joining packed bytes costs a fraction of a microsecond a sequence, which
is less than NumPy takes to start one operation.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..device.batch import ADAPTER, EXTENT, FIRST_PAGE, POSITION, ROW_FIELDS, TOKEN, Batch, Sampling
from .generation import Generation
from .scheduler import Schedule

_pack_row = struct.Struct(f"={ROW_FIELDS}i").pack
_join = bytearray().join
_I32, _F32 = np.dtype(np.int32), np.dtype(np.float32)


class Run(NamedTuple):
    """Adjacent rows of one sequence."""

    generation: Generation
    #: Its first position, and its first row in the batch.
    start: int
    row: int
    #: How many of the sequence's own tokens it has, and the proposals that follow them.
    known: int
    proposals: Sequence[int]


@dataclass(slots=True)
class Packed:
    batch: Batch
    sampling: Sampling
    #: The leading rows, each the one of its sequence. They are also the leading outputs.
    singles: list[Generation]
    runs: list[Run]
    #: By output: the generations that draw a token. For those with proposals, there is one more for each.
    drawing: dict[int, Generation]
    #: The first output and the number of them, for each run of a prompt whose tokens are scored.
    scored: list[tuple[Generation, int, int]]


def run_rows(tokens: Sequence[int], start: int, first_page: int, adapter: int, extent: int) -> bytes:
    if len(tokens) < 16:
        return b"".join([_pack_row(t, i, first_page, adapter, extent) for i, t in enumerate(tokens, start)])
    table = np.empty((len(tokens), ROW_FIELDS), _I32)
    table[:, TOKEN], table[:, POSITION] = tokens, np.arange(start, start + len(tokens))
    table[:, FIRST_PAGE], table[:, ADAPTER], table[:, EXTENT] = first_page, adapter, extent
    return table.tobytes()


def joined(
    rows: Sequence[bytes], pages: Sequence[Sequence[int]], outputs: NDArray[np.int32], singles: int
) -> Batch:
    table, listed = np.frombuffer(_join(rows), _I32), np.frombuffer(_join(pages), _I32)  # type: ignore[arg-type]
    return Batch(table.reshape(-1, ROW_FIELDS), listed, outputs, singles)


def sampling_for(batch: Batch, owners: Sequence[Generation]) -> Sampling:
    """`owners` has the generation of each output. A draw is keyed on the position of its token."""
    temperature_top_p = np.ndarray((len(owners), 2), _F32, _join([each.temperature_top_p for each in owners]))
    top_k_seed = np.ndarray((len(owners), 4), _I32, _join([each.top_k_seed for each in owners]))
    top_k_seed[:, 3] = batch.rows[batch.outputs, POSITION] + 1
    return Sampling(temperature_top_p, top_k_seed)


def pack(
    schedule: Schedule[Generation], proposed: Mapping[Generation, Sequence[int]], singly: bool
) -> Packed:
    """`singly` says whether rows that share a sequence may be taken one at a time."""
    singles, chunks = schedule
    if proposed:
        chunks = [(each, 1) for each in singles if each in proposed] + chunks
        singles = [each for each in singles if each not in proposed]
    pages = [single.pages for single in singles]
    *firsts, first_page = itertools.accumulate(map(len, pages), initial=0)
    rows = [
        _pack_row(each.awaited or each.tokens[-1], each.computed, first, each.adapter, each.computed + 1)
        for each, first in zip(singles, firsts, strict=True)
    ]

    row = leading = len(singles)
    owners, outputs, drawing, runs, scored = (
        singles.copy(),
        list(range(row)),
        dict(enumerate(singles)),
        [],
        [],
    )
    for each, count in chunks:
        start, length, proposals = each.computed, len(each.tokens), proposed.get(each, ())
        rows.append(
            run_rows(
                [*each.tokens[start : start + count], *proposals], start, first_page, each.adapter, length
            )
        )
        runs.append(Run(each, start, row, count, proposals))
        pages.append(each.pages)
        first_page += len(each.pages)
        wanted = (
            range(max(each.unread, start), min(start + count, each.prompt_length - 1)) if each.scored else ()
        )
        if wanted:
            scored.append((each, len(outputs), len(wanted)))
            outputs += [row + position - start for position in wanted]
        if start + count == length:
            drawing[len(outputs)] = each
            outputs += range(row + count - 1, row + count + len(proposals))
        owners += [each] * (len(outputs) - len(owners))
        leading += (count + len(proposals)) * (singly and leading == row and bool(proposals))
        row += count + len(proposals)

    # A step has at least one output. If no prompt ends in it, that is row 0, and it is thrown away.
    batch = joined(rows, pages, np.array(outputs or [0], _I32), leading + (len(singles) < leading == row))
    batch.fed = any(single.awaited for single in singles)
    return Packed(batch, sampling_for(batch, owners or [chunks[0][0]]), singles, runs, drawing, scored)
