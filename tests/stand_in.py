"""A session with no model in it, for fast tests of the engine.

Each cache slot holds a hash of everything that real keys and values depend on, read through the batch's own
page lists. A wrong, stale or shared page changes the tokens, which `expected` computes with no pages.
"""

import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tank_runtime.bundle.manifest import LanguageModel, Manifest, Pool
from tank_runtime.device.batch import Sampled
from tank_runtime.model import Model

VOCAB, EOS = 50, 2


def _slot(earlier, token, adapter, long):
    return zlib.crc32(np.array([*earlier, token, adapter, long], np.int64).tobytes())


def expected(prompt, count, adapter=-1, rope_switch=0):
    tokens = list(prompt)
    for _ in range(count):
        slots = []
        for token in tokens:
            slots.append(_slot(slots, token, adapter, 0 < rope_switch < len(tokens)))
        tokens.append(slots[-1] % VOCAB)
    return tokens[len(prompt) :]


class StandInSession:
    def __init__(self, config, free=None):
        self.config, self.free = config, free
        self.batches, self.samplings, self.caches = [], [], []
        #: Sequences that start with this token give NaN.
        self.poison = None

    def free_bytes(self):
        return self.free

    def new_cache(self, pages):
        self.caches.append(pages)
        shapes = [(pages, pool.page_size, pool.page_elements // pool.page_size) for pool in self.config.pools]
        return SimpleNamespace(pages=pages, pools=[np.full(shape, -1, np.int64) for shape in shapes])

    def logits(self, batch, cache):
        return np.eye(VOCAB, dtype=np.float32)[self._forward(batch, cache) % VOCAB]

    def submit(self, *arguments):
        return SimpleNamespace(wait=lambda: self.sample(*arguments))

    def sample(self, batch, cache, sampling):
        assert (
            sampling.temperature_top_p.shape == (len(batch.outputs), 2)
            and sampling.temperature_top_p.dtype == np.float32
        )
        assert sampling.top_k_seed.shape == (len(batch.outputs), 4) and sampling.top_k_seed.dtype == np.int32
        self.samplings.append(sampling)
        tokens = (self._forward(batch, cache) % VOCAB).astype(np.int32)
        firsts = cache.pools[0][batch.pages[batch.rows[batch.outputs, 2]], 0, 0]
        poisoned = (firsts == _slot([], self.poison, -1, False)) if self.poison is not None else firsts < 0
        return Sampled(tokens, np.where(poisoned, np.nan, -1).astype(np.float32))

    def _forward(self, batch, cache):
        self.batches.append(batch)
        size, switch = self.config.page_size, self.config.rope_switch
        assert batch.rows.dtype == batch.pages.dtype == batch.outputs.dtype == np.int32
        assert len(batch.outputs) and (batch.pages >= 0).all() and (batch.pages < cache.pages).all()
        owners = batch.rows[:, 2].tolist()
        assert all(owners.count(owner) == 1 for owner in owners[: batch.decode_rows])
        for pool in cache.pools:
            pool[0] = len(self.batches)
        states = []
        for token, position, first, adapter, extent in batch.rows.tolist():
            assert 0 <= token < VOCAB and 0 <= position < extent
            pages = batch.pages[first : first + position // size + 1]
            earlier, *others = (pool[pages, :, -1].flatten()[:position] for pool in cache.pools)
            assert all((other == earlier).all() for other in others)
            states.append(_slot(earlier, token, adapter, 0 < switch < extent))
            for pool in cache.pools:
                pool[pages[position // size], position % size] = states[-1]
        return np.array(states)[batch.outputs]


def stand_in_config(page_size=4, max_seq_len=64, rope_switch=0, pools=1):
    both = (
        Pool("kv", "paged_kv", "f32", page_size, layers=(0,), kv_heads=1, head_dim=8),
        Pool("wide", "paged_kv", "f16", page_size, layers=(1, 2), kv_heads=2, head_dim=6),
    )
    return LanguageModel("llama", VOCAB, 1, max_seq_len, (EOS,), (1,), both[:pools], {}, rope_switch)


def stand_in_model(folder="no-bundle", free=None, pools=1, **options):
    """A model and its session. It has a tokenizer if `folder` does."""
    session = StandInSession(stand_in_config(pools=pools), free)
    manifest = Manifest("cpu", (), {}, {}, {}, session.config)
    return Model(Path(folder), manifest, session, **options), session
