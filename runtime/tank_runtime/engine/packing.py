"""A schedule as the arrays of one step.

The device waits while this runs. Joining packed bytes costs a fraction of a microsecond a sequence, which
is less than NumPy takes to start one operation.
"""

from __future__ import annotations

import struct

import numpy as np

from ..batch import ADAPTER, EXTENT, FIRST_PAGE, POSITION, ROW_FIELDS, TOKEN, Batch, Sampling
from .request import Generation
from .scheduler import Schedule

_pack_row = struct.Struct(f"={ROW_FIELDS}i").pack
_pack_int = struct.Struct("=i").pack
_join = bytearray().join
_I32, _F32 = np.dtype(np.int32), np.dtype(np.float32)


def pack(schedule: Schedule[Generation], page_size: int) -> tuple[Batch, Sampling, list[Generation]]:
    """The batch, how to sample its outputs, and the generation that each output belongs to."""
    singles, chunks = schedule
    rows, pages, first_page = [], [], 0
    for single in singles:
        position = single.computed
        rows.append(_pack_row(single.tokens[position], position, first_page, single.adapter, position + 1))
        pages.append(single.pages)
        first_page += len(single.pages)

    row_count = len(singles)
    sampled, outputs = singles.copy(), np.arange(row_count + len(chunks), dtype=_I32)
    for prompt, count in chunks:
        start, end = prompt.computed, prompt.computed + count
        table = np.empty((count, ROW_FIELDS), _I32)
        table[:, TOKEN], table[:, POSITION] = prompt.tokens[start:end], np.arange(start, end)
        table[:, FIRST_PAGE], table[:, ADAPTER] = first_page, prompt.adapter
        table[:, EXTENT] = len(prompt.tokens)
        rows.append(table.tobytes())
        pages.append(prompt.pages[: -(-end // page_size)])
        first_page += len(pages[-1])
        row_count += count
        if end == len(prompt.tokens):
            outputs[len(sampled)] = row_count - 1
            sampled.append(prompt)

    # A step has at least one output. If no prompt ends in it, that is row 0, and it is thrown away.
    drawn = sampled or [chunks[0][0]]
    reals = _join([generation.reals for generation in drawn])
    integers = _join([generation.draw + _pack_int(len(generation.tokens)) for generation in drawn])
    batch = Batch(
        np.ndarray((row_count, ROW_FIELDS), _I32, _join(rows)),
        np.ndarray((first_page,), _I32, _join(pages)),
        outputs[: len(drawn)],
        len(singles),
    )
    sampling = Sampling(np.ndarray((len(drawn), 2), _F32, reals), np.ndarray((len(drawn), 4), _I32, integers))
    return batch, sampling, sampled
