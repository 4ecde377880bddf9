"""A schedule as the arrays of one step.

The device may wait while this runs. Joining packed bytes costs a fraction of a microsecond a sequence, which
is less than NumPy takes to start one operation.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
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
    #: The first position, and the first row in the batch.
    start: int
    row: int
    #: How many of the sequence's own tokens the run has. The proposals follow them.
    known: int
    proposals: Sequence[int]

    @property
    def end(self) -> int:
        """The position after its last known token."""
        return self.start + self.known


@dataclass(slots=True)
class Packed:
    batch: Batch
    sampling: Sampling
    #: The generations with one row each. Theirs are the leading rows, and the leading outputs.
    decodes: list[Generation]
    runs: list[Run]
    #: The generation of each output.
    owners: list[Generation]
    #: The generations that draw a token, by output. The outputs of a generation's proposals follow its own.
    drawing: dict[int, Generation]

    def spans(self) -> Iterator[tuple[Generation, slice]]:
        """Yields each generation with its rows."""
        for row, generation in enumerate(self.decodes):
            yield generation, slice(row, row + 1)
        for run in self.runs:
            yield run.generation, slice(run.row, run.row + run.known + len(run.proposals))

    def add_outputs(self, rows: Mapping[Generation, range]) -> range:
        """Asks for the logits of more rows, and returns their places among the outputs."""
        first = len(self.owners)
        self.owners += [generation for generation, own in rows.items() for _ in own]
        self.batch.outputs = np.concatenate([self.batch.outputs[:first], *rows.values()], dtype=_I32)
        self.sampling = sampling_for(self.batch, self.owners)
        return range(first, len(self.owners))


def run_rows(tokens: Sequence[int], start: int, first_page: int, adapter: int, extent: int) -> bytes:
    """The rows of consecutive tokens of one sequence."""
    if len(tokens) < 16:
        return b"".join([_pack_row(t, i, first_page, adapter, extent) for i, t in enumerate(tokens, start)])
    table = np.empty((len(tokens), ROW_FIELDS), _I32)
    table[:, TOKEN], table[:, POSITION] = tokens, np.arange(start, start + len(tokens))
    table[:, FIRST_PAGE], table[:, ADAPTER], table[:, EXTENT] = first_page, adapter, extent
    return table.tobytes()


def batch_of(
    rows: Sequence[bytes],
    pages: Sequence[Sequence[int]],
    outputs: Sequence[int] | NDArray[np.int32],
    decode_rows: int = 0,
    short_run_rows: int = 0,
) -> Batch:
    table, listed = np.frombuffer(_join(rows), _I32), np.frombuffer(_join(pages), _I32)  # type: ignore[arg-type]
    return Batch(table.reshape(-1, ROW_FIELDS), listed, np.array(outputs, _I32), decode_rows, short_run_rows)


def sampling_for(batch: Batch, owners: Sequence[Generation]) -> Sampling:
    """`owners` has the generation of each output. A draw is keyed on the position of its token."""
    temperature_top_p = np.ndarray((len(owners), 2), _F32, _join([each.temperature_top_p for each in owners]))
    top_k_seed = np.ndarray((len(owners), 4), _I32, _join([each.top_k_seed for each in owners]))
    top_k_seed[:, 3] = batch.rows[batch.outputs, POSITION] + 1
    return Sampling(temperature_top_p, top_k_seed)


def pack(schedule: Schedule[Generation], proposed: Mapping[Generation, Sequence[int]]) -> Packed:
    """Single rows come first, then those of decoding sequences with proposals, and then the prompts."""
    decodes, chunks = schedule
    if proposed:
        chunks = [(each, 1) for each in decodes if each in proposed] + chunks
        decodes = [each for each in decodes if each not in proposed]
    pages = [each.pages for each in decodes]
    *first_pages, first_page = itertools.accumulate(map(len, pages), initial=0)
    rows = [
        _pack_row(
            each.tokens[-1] if each.pending_row is None else ~each.pending_row,
            each.computed, first, each.adapter, each.computed + 1,
        )
        for each, first in zip(decodes, first_pages, strict=True)
    ]  # fmt: skip

    row = short_end = len(decodes)
    owners, outputs, drawing = decodes.copy(), list(range(row)), dict(enumerate(decodes))
    runs = []
    for each, count in chunks:
        start, length, proposals = each.computed, len(each.tokens), proposed.get(each, ())
        tokens = [*each.tokens[start : start + count], *proposals]
        if each.pending_row is not None:
            tokens, length = [~each.pending_row, *proposals], length + 1
        rows.append(run_rows(tokens, start, first_page, each.adapter, length))
        runs.append(Run(each, start, row, count, proposals))
        pages.append(each.pages)
        first_page += len(each.pages)
        if start + count == length:
            drawing[len(outputs)] = each
            outputs += range(row + count - 1, row + len(tokens))
            owners += [each] * (1 + len(proposals))
        if proposals and short_end == row:
            short_end += len(tokens)
        row += len(tokens)

    # A step has at least one output. If no prompt ends in it, that is row 0, and it is thrown away.
    batch = batch_of(rows, pages, outputs or [0], len(decodes), short_end - len(decodes))
    batch.fed = any(each.pending_row is not None for each in schedule.decodes)
    return Packed(batch, sampling_for(batch, owners or [chunks[0][0]]), decodes, runs, owners, drawing)
