"""The arguments of `prefill_bsN` and `decode_bsN`, checked and turned into ragged batches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import checks
from ..bundle.manifest import LanguageModel
from ..errors import RequestError


@dataclass(frozen=True)
class Ragged:
    """The tokens of a rectangular batch that are not padding. `batch.Batch` describes rows and pages."""

    rows: NDArray[np.int32]
    pages: NDArray[np.int32]
    #: `[batch, length]`: which tokens have a row.
    live: NDArray[np.bool_]
    #: Whether each sequence has one row, which follows its cached tokens.
    decodes: bool = False


def prefill_rows(model: LanguageModel, pool: int, tokens: Any, seq_lens: Any, seq_block_ids: Any) -> Ragged:
    tokens = checks.integer_array("tokens", tokens, ("batch", "length"))
    lengths = _lengths(model, seq_lens, len(tokens))
    if lengths.max() > tokens.shape[1]:
        raise RequestError(f"seq_lens holds {lengths.max()}, but tokens has only {tokens.shape[1]} columns.")
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    return _ragged(model, pool, tokens, positions, lengths, seq_block_ids)


def decode_rows(
    model: LanguageModel, pool: int, tokens: Any, seq_lens: Any, start_positions: Any, seq_block_ids: Any
) -> Ragged:
    tokens = checks.integer_array("tokens", tokens, ("batch", 1))
    lengths = _lengths(model, seq_lens, len(tokens))
    starts = checks.integer_array("start_positions", start_positions, (len(tokens),))
    if ((starts != lengths - 1) & (lengths > 0)).any():
        raise RequestError("seq_lens counts the new token, so start_positions must be seq_lens - 1.")
    if model.rope_switch and (lengths == model.rope_switch + 1).any():
        raise RequestError(
            f"Beyond {model.rope_switch:,} tokens this model rotates every key differently (LongRoPE), so "
            "the cached ones no longer hold. Prefill the whole sequence again, with the new token."
        )
    ragged = _ragged(model, pool, tokens, np.maximum(lengths - 1, 0)[:, None], lengths, seq_block_ids)
    return replace(ragged, decodes=True)


def _lengths(model: LanguageModel, seq_lens: Any, batch: int) -> NDArray[np.int64]:
    lengths = checks.integer_array("seq_lens", seq_lens, (batch,))
    checks.within("seq_lens", lengths, 0, model.max_seq_len, "this bundle's lengths (--max-seq-len)")
    return lengths


def _ragged(
    model: LanguageModel,
    pool: int,
    tokens: NDArray[np.int64],
    positions: NDArray[np.int64],
    lengths: NDArray[np.int64],
    seq_block_ids: Any,
) -> Ragged:
    page_size = model.page_size
    table = checks.integer_array("seq_block_ids", seq_block_ids, (len(tokens), "blocks"))
    counts = -(-lengths // page_size)
    if counts.max() > table.shape[1]:
        raise RequestError(
            f"A sequence of {lengths.max()} tokens needs {counts.max()} pages of {page_size}, "
            f"but seq_block_ids has {table.shape[1]} columns."
        )
    pages = table[np.arange(table.shape[1]) < counts[:, None]]
    checks.within("seq_block_ids", pages, 0, pool - 1, "this cache's pages")
    # Some hosts fill a batch with one-token sequences in page 0, and ignore their logits.
    if (np.repeat(lengths, counts)[pages == 0] > 1).any():
        raise RequestError("seq_block_ids puts a sequence in page 0, which padding overwrites. Start at 1.")

    live = positions < lengths[:, None]
    owner = live.nonzero()[0]
    token, position, first_page = tokens[live], positions[live], (counts.cumsum() - counts)[owner]
    checks.within("tokens", token, 0, model.vocab_size - 1, "token ids")
    slots = pages[first_page + position // page_size] * page_size + position % page_size
    _check_writes(slots, position * model.vocab_size + token, page_size)
    rows = np.stack(
        [token, position, first_page * len(model.part_windows), np.full_like(token, -1), lengths[owner]],
        axis=1,
    )
    return Ragged(rows.astype(np.int32), parts_of(model, pages), live)


def parts_of(model: LanguageModel, pages: NDArray[Any]) -> NDArray[np.int32]:
    """The page list that names every part of these pages."""
    parts = len(model.part_windows)
    return (pages[:, None] * parts + np.arange(parts)).ravel().astype(np.int32)


def _check_writes(slots: NDArray[np.int64], contents: NDArray[np.int64], page_size: int) -> None:
    order = slots.argsort()
    clashes = slots[order][1:][(np.diff(slots[order]) == 0) & (np.diff(contents[order]) != 0)]
    if clashes.size and clashes[-1] >= page_size:
        raise RequestError(
            f"seq_block_ids sends different tokens to one slot of page {clashes[-1] // page_size}."
        )
