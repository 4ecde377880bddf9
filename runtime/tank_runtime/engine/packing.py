"""A schedule as the arrays of one step.

The device waits while this runs. Joining packed bytes costs a fraction of a microsecond a sequence, which
is less than NumPy takes to start one operation.
"""

from __future__ import annotations

import itertools
import struct

import numpy as np

from ..device.batch import ADAPTER, EXTENT, FIRST_PAGE, POSITION, ROW_FIELDS, TOKEN, Batch, Sampling
from .generation import Generation
from .scheduler import Schedule

_pack_row = struct.Struct(f"={ROW_FIELDS}i").pack
_join = bytearray().join
_I32, _F32 = np.dtype(np.int32), np.dtype(np.float32)


def pack(schedule: Schedule[Generation], page_size: int) -> tuple[Batch, Sampling, list[Generation]]:
    """The batch, how to sample its outputs, and the generation that each output belongs to."""
    decode_rows, chunks = schedule
    pages = [single.pages for single in decode_rows]
    *firsts, first_page = itertools.accumulate(map(len, pages), initial=0)
    rows = [
        _pack_row(single.tokens[-1], single.computed, first, single.adapter, single.computed + 1)
        for single, first in zip(decode_rows, firsts, strict=True)
    ]

    row_count = len(decode_rows)
    sampled, outputs = decode_rows.copy(), np.arange(row_count + len(chunks), dtype=_I32)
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
    outputs = outputs[: len(drawn)]
    table = np.ndarray((row_count, ROW_FIELDS), _I32, _join(rows))
    temperature_top_p = np.ndarray(
        (len(drawn), 2), _F32, _join([generation.temperature_top_p for generation in drawn])
    )
    top_k_seed = np.ndarray((len(drawn), 4), _I32, _join([generation.top_k_seed for generation in drawn]))
    top_k_seed[:, 3] = table[outputs, EXTENT] if chunks else table[:, EXTENT]
    batch = Batch(table, np.ndarray((first_page,), _I32, _join(pages)), outputs, len(decode_rows))
    return batch, Sampling(temperature_top_p, top_k_seed), sampled
