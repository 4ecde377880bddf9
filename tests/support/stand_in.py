"""A session with no model in it, for fast tests of the engine.

Each cache slot holds a hash of everything that real keys and values depend on, read through the batch's own
page lists. A wrong, stale or shared page changes the tokens, which `expected` computes with no pages.
"""

import dataclasses
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tank_runtime.bundle import sizing
from tank_runtime.bundle.manifest import LanguageModel, Manifest, Pool
from tank_runtime.device.batch import ROUND_SLOTS, Sampled
from tank_runtime.errors import StageLostError
from tank_runtime.model import Model

VOCAB, EOS = 50, 2


def _slot(before, token, adapter, long):
    return zlib.crc32(np.array([before, token, adapter, long], np.int64).tobytes())


def expected(prompt, count, adapter=-1, rope_switch=0):
    tokens = list(prompt)
    for _ in range(count):
        slot = 0
        for token in tokens:
            slot = _slot(slot, token, adapter, 0 < rope_switch < len(tokens))
        tokens.append(slot % VOCAB)
    return tokens[len(prompt) :]


class StandInSession:
    entry_points, overlaps = frozenset({"feed", "trim", "hidden"}), False
    stages, streams_experts, step_tokens = 1, False, 512

    def __init__(self, config, free=None):
        self.model, self.free = config, free
        self.batches, self.samplings, self.caches = [], [], []
        #: Sequences that start with this token give NaN.
        self.poison = None
        #: The device's list of tokens.
        self.tokens = np.full(16 * ROUND_SLOTS, -1, np.int32)

    def rooms(self):
        return [sizing.Room(False, self.free, self.model.page_bytes)]

    def scores_on_device(self, top):
        return False

    def new_cache(self, pages):
        """A slot has its own hash, and the one before it."""
        self.caches.append(pages)
        slots = np.full((pages * len(self.model.part_windows), self.model.page_size, 2), -1, np.int64)
        return SimpleNamespace(pages=pages, slots=slots, states=np.full(pages, -1, np.int64))

    def logits(self, batch, cache):
        return np.eye(VOCAB, dtype=np.float32)[self._run(batch, cache) % VOCAB]

    def forward(self, batch, cache, streams=()):
        rows = batch.rows.copy()
        if batch.acceptance:
            rows = self.accept(rows, batch.acceptance.of_rows(rows), batch.acceptance.proposals)
        fed = rows[:, 0] < 0
        assert batch.fed == fed.any()
        if batch.fed:
            rows[fed, 0] = self.tokens[~rows[fed, 0]]
        self._results = self._run(dataclasses.replace(batch, rows=rows), cache)
        firsts = cache.slots[batch.pages[rows[batch.outputs, 2]], 0, 0]
        self._poisoned = firsts == (self.poison is not None and _slot(0, self.poison, -1, False))
        if self.stages == 1:
            return None
        own = self._results, self._poisoned

        def finish():
            if self.loses_stage():
                cache.slots[:] = cache.states[:] = -1
                raise StageLostError("Lost.", is_back=True)
            self._results, self._poisoned = own

        return finish

    def loses_stage(self):
        return False

    def accept(self, values, sources, proposals):
        def accepted(first):
            return (
                0 if first < 0 else int((proposals[first:] != self.tokens[first : len(proposals)]).argmax())
            )

        return (values + np.where(values < 0, -1, 1) * np.vectorize(accepted)(sources)).astype(np.int32)

    def sample(self, cache, sampling, constraints=None, scoring=None):
        count = len(self._results)
        assert (
            sampling.temperature_top_p.shape == (count, 2) and sampling.temperature_top_p.dtype == np.float32
        )
        assert sampling.top_k_seed.shape == (count, 4) and sampling.top_k_seed.dtype == np.int32
        self.samplings.append(sampling)
        self.tokens[:count] = self._results % VOCAB
        result = Sampled(self.tokens[:count].copy(), np.where(self._poisoned, np.nan, -1).astype(np.float32))
        return lambda nap: result

    def _run(self, batch, cache):
        self.batches.append(batch)
        size, switch, windows = self.model.page_size, self.model.rope_switch, self.model.part_windows
        parts, owners, results = len(windows), batch.rows[:, 2].tolist(), []
        assert batch.rows.dtype == batch.pages.dtype == batch.outputs.dtype == np.int32
        assert len(batch.outputs) and (batch.pages >= 0).all() and (batch.pages < cache.pages * parts).all()
        assert all(owners.count(owner) == 1 for owner in owners[: batch.decode_rows])
        cache.slots[:parts] = len(self.batches)
        for token, position, first, adapter, extent in batch.rows.tolist():
            assert 0 <= token < VOCAB and position >= 0
            pages = batch.pages[first : first + (position // size + 1) * parts].reshape(-1, parts)
            befores = set()
            for own, window in zip(pages.T, windows, strict=True):
                seen = cache.slots[own].reshape(-1, 2)[:position][1 - window if window else 0 :]
                assert (seen[1:, 1] == seen[:-1, 0]).all() and (len(seen) < position or not seen[:1, 1].any())
                befores.add(seen[-1, 0] if position else 0)
            (before,) = befores
            results.append(_slot(before, token, adapter, 0 < switch < extent))
            cache.slots[pages[-1], position % size] = results[-1], before
            if self.model.recurrent and position < extent:
                assert not position or cache.states[pages[(position - 1) // size, 0]] == before
                cache.states[pages[-1, 0]] = results[-1]
        return np.array(results)[batch.outputs]


def stand_in_config(page_size=4, max_seq_len=64, rope_switch=0, pools=("kv",)):
    kinds = {
        "kv": Pool("kv", "paged_kv", "f32", page_size, layers=(0,), kv_heads=1, head_dim=8),
        "window": Pool("window", "paged_kv", "f32", page_size, (1, 2), 2, 4, window=5, parts=2),
        "wide": Pool("wide", "paged_kv", "f32", page_size, (4,), 1, 8, window=11),
        "state": Pool("state", "recurrent", "f16", page_size, (3,), 1, 8, state_elements=192),
    }
    return LanguageModel(
        "llama", VOCAB, 1, max_seq_len, (EOS,), (1,), tuple(map(kinds.get, pools)), {}, rope_switch
    )


def stand_in_model(folder="no-bundle", free=None, pools=("kv",), **options):
    """A model and its session. It has a tokenizer if `folder` does."""
    session = StandInSession(stand_in_config(pools=pools), free)
    manifest = Manifest("cpu", (), {}, {}, {}, session.model)
    return Model(Path(folder), manifest, session, **options), session
