"""Forward passes that go around the engine, and return whole logits."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .. import checks
from ..bundle import sizing
from ..device.batch import ADAPTER, FIRST_PAGE, POSITION, Batch
from ..errors import RequestError, not_finite
from .rectangular import Ragged, prefill_rows

if TYPE_CHECKING:
    from ..device.session import Cache, Session


@dataclass(frozen=True, eq=False)
class KVCache:
    """Pages on the device, for `Model.prefill` and `Model.decode`."""

    pages: int
    _storage: Cache = field(repr=False)
    _session: Session = field(repr=False)
    #: For each page, the position of the last token that was computed in it, or -1.
    _last_positions: NDArray[np.int32] = field(repr=False)


class ForwardPasses:
    def __init__(self, session: Session, step_tokens: int) -> None:
        self.session, self._model, self._step_tokens = session, session.model, step_tokens
        self._scratch: KVCache | None = None
        self._scratch_lock = threading.Lock()

    def new_cache(self, pages: int) -> KVCache:
        sizing.check_fits(pages, self.session.rooms())
        return KVCache(pages, self.session.new_cache(pages), self.session, np.full(pages, -1, np.int32))

    def pages_of(self, cache: object) -> int:
        if not isinstance(cache, KVCache) or cache._session is not self.session:
            raise RequestError("cache must come from this model's `new_cache`.")
        return cache.pages

    def logits(self, tokens: Sequence[int], adapter_slot: int) -> NDArray[np.float32]:
        """Runs one sequence, in a cache that is kept for the next."""
        ids = checks.token_ids("tokens", tokens, self._model.vocab_size)
        if len(ids) > self._model.max_seq_len:
            raise RequestError(
                f"The prompt is too long: it has {len(ids):,} tokens, and this bundle's context holds "
                f"{self._model.max_seq_len:,}. Shorten it, or build with a larger --max-seq-len."
            )
        pages = self._model.pages_for(len(ids))
        with self._scratch_lock:
            if self._scratch is None or self._scratch.pages <= pages:
                self._scratch = None  # The old cache is freed before the new one is allocated.
                self._scratch = self.new_cache(1 + 2 ** (pages - 1).bit_length())
            table = np.arange(1, pages + 1)[None]
            ragged = prefill_rows(self._model, self._scratch.pages, ids[None], [len(ids)], table)
            ragged.rows[:, ADAPTER] = adapter_slot
            return self.run(ragged, self._scratch)[0]

    def run(self, ragged: Ragged, cache: KVCache) -> NDArray[np.float32]:
        """Returns `[batch, length, vocab]`, with zeros for padding."""
        if self._model.recurrent:
            self._track_states(ragged, cache._last_positions)
        logits = np.zeros((ragged.live.size, self._model.vocab_size), np.float32)
        places = np.flatnonzero(ragged.live)
        for start in range(0, len(places), self._step_tokens):
            chunk = slice(start, start + self._step_tokens)
            rows = ragged.rows[chunk]
            outputs = np.arange(len(rows), dtype=np.int32)
            batch = Batch(rows, ragged.pages, outputs, len(rows) if ragged.decodes else 0)
            logits[places[chunk]] = computed = self.session.logits(batch, cache._storage)
            if not (finite := np.isfinite(computed).all(1)).all():
                raise not_finite(int(rows[finite.argmin(), POSITION]))
        return logits.reshape(*ragged.live.shape, self._model.vocab_size)

    def _track_states(self, ragged: Ragged, last_positions: NDArray[np.int32]) -> None:
        """A page has only the recurrent state after its last token, so decoding can only go on from there."""
        parts, positions = len(self._model.part_windows), ragged.rows[:, POSITION]

        def pages_at(at: NDArray[np.int32]) -> NDArray[np.int32]:
            return ragged.pages[ragged.rows[:, FIRST_PAGE] + at // self._model.page_size * parts] // parts

        if ragged.decodes:
            held = last_positions[pages_at(np.maximum(positions - 1, 0))]
            if (wrong := (positions > 0) & (held != positions - 1)).any():
                raise RequestError(
                    f"Position {positions[wrong][0]} cannot be decoded: this model has recurrent layers, and "
                    "the cache does not hold their state after the position before. Decode each position "
                    "once, in order, or prefill the sequence again."
                )
        pages = pages_at(positions)
        last_positions[pages] = -1
        np.maximum.at(last_positions, pages, positions)
