"""A loaded bundle: the Python interface to a language model."""

from __future__ import annotations

import functools
import numbers
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import checks
from .bundle import sizing
from .bundle.file_names import MLIR, PARAMETERS, TOKENIZER
from .bundle.folder import check_files, unchanged
from .bundle.manifest import LanguageModel, Manifest
from .device.batch import ADAPTER, Batch
from .engine import Engine, Generation, Request
from .engine.rectangular import Ragged, decode_rows, prefill_rows
from .errors import BundleError, OptionError, RequestError
from .lora import pack_adapters
from .text.loading import load_tokenizer
from .text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from .device.session import Cache, Session

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Completion:
    #: Without special tokens or the stop string. Empty if the bundle has no tokenizer.
    text: str
    #: The new tokens, with the one that ended them.
    token_ids: list[int]
    #: "stop" after an EOS token or a stop string; "length" at `max_tokens` or the end of the context.
    finish_reason: str
    #: The thoughts of a model that keeps them apart from its answer.
    reasoning: str = ""


@dataclass(frozen=True, eq=False)
class KVCache:
    """Pages on the device, for `Model.prefill` and `Model.decode`."""

    pages: int
    _storage: Cache = field(repr=False)
    _session: Session = field(repr=False)


def load(
    bundle: str | os.PathLike[str],
    kv_pages: int | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    *,
    threads: int | None = None,
    max_batch: int = 256,
    prefix_cache: bool = True,
    random_weights: int | None = None,
    check: bool = True,
) -> Model:
    """Loads a bundle onto its device.

    `kv_pages` sizes the cache that `generate` and `stream` share; by default it follows the free memory.
    `adapters` gives a name to each LoRA adapter's folder, and a request picks one by that name.
    `random_weights` is a seed that stands in for the weights. `check` compares the files' checksums first.
    """
    given = {"kv_pages": (kv_pages, 2), "threads": (threads, 1), "random_weights": (random_weights, 0)}
    for name, (value, least) in given.items():
        if value is not None:
            checks.integer(name, value, least, OptionError)
    checks.integer("max_batch", max_batch, 1, OptionError)
    paths = _adapter_paths(adapters)
    folder = Path(bundle)
    with unchanged(folder) as manifest:
        config = language_model(folder, manifest)
        packed = pack_adapters(paths.values(), config) if paths else None
        if check:
            unread = {MLIR} if random_weights is None else {MLIR, PARAMETERS}
            check_files(folder, manifest, manifest.files.keys() - unread)

        from .device.session import Session

        session = Session(folder, manifest, threads=threads, random_weights=random_weights)
        if packed is not None:
            session.set_adapters(packed)
        return Model(folder, manifest, session, kv_pages, max_batch, prefix_cache, list(paths))


def _adapter_paths(adapters: object) -> dict[str, str | os.PathLike[str]]:
    if adapters is None:
        return {}
    if isinstance(adapters, Mapping) and all(
        isinstance(name, str) and name and isinstance(path, str | os.PathLike)
        for name, path in adapters.items()
    ):
        return dict(adapters)
    raise OptionError('adapters must map names to paths, as in {"sql": "path/to/adapter"}.')


def language_model(folder: Path, manifest: Manifest) -> LanguageModel:
    if manifest.model is None:
        raise BundleError(f"{folder} holds a plain module, not a language model. Use `load_module`.")
    return manifest.model


class Model:
    """What `load` returns. Any number of threads may use it, and their requests share steps."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        session: Session,
        kv_pages: int | None = None,
        max_batch: int = 256,
        prefix_cache: bool = True,
        adapters: Sequence[str] = (),
    ) -> None:
        self.manifest, self._config = manifest, language_model(folder, manifest)
        self.vocab_size, self.max_seq_len = self._config.vocab_size, self._config.max_seq_len
        self.page_size = self._config.page_size
        #: The slot of each loaded adapter, by its name.
        self.adapters = {name: slot for slot, name in enumerate(adapters)}
        self._folder, self._session = folder, session
        # Read now: the folder may be rebuilt or moved while the model is in use.
        self._tokenizer = load_tokenizer(folder) if (folder / TOKENIZER).exists() else None
        self._kv_pages, self._max_batch, self._prefix_cache = kv_pages, max_batch, prefix_cache
        self._step_tokens = sizing.step_tokens(manifest)
        self._engine: Engine | None = None
        self._scratch: KVCache | None = None
        self._engine_lock, self._scratch_lock = threading.Lock(), threading.Lock()
        if kv_pages is not None:
            sizing.check_fits(self._config, kv_pages, session.free_bytes())

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"{self._folder} has no tokenizer, so it works on token ids and not on text.")
        return self._tokenizer

    @property
    def engine(self) -> Engine:
        """The engine behind `generate` and `stream`. Its KV cache is allocated on first use."""
        with self._engine_lock:
            if self._engine is None:
                pages = self._kv_pages or sizing.default_pages(
                    self._config, sizing.on_gpu(self.manifest), self._session.free_bytes(), self._max_batch
                )
                self._engine = Engine(
                    self._session,
                    self.new_cache(pages)._storage,
                    self._config,
                    self._tokenizer,
                    max_batch=self._max_batch,
                    step_tokens=self._step_tokens,
                    prefix_cache=self._prefix_cache,
                    adapter_slots=len(self.adapters),
                )
            return self._engine

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_tokens: int | None = 32,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        adapter: str | Sequence[str | None] | None = None,
    ) -> list[Completion]:
        """One completion for each prompt, which is text or token ids. Each is what it would be alone.

        `adapter` is one name for all prompts, or a list with a name or None for each.
        """
        settings = (max_tokens, temperature, top_k, top_p, seed, stop, ignore_eos)
        listed = _as_prompts(prompts)
        names: Sequence[Any] = adapter if isinstance(adapter, list | tuple) else [adapter] * len(listed)
        if len(names) != len(listed):
            raise RequestError(f"adapter lists {len(names)} names for {len(listed)} prompts.")
        generations = [self._prepare(each, *settings, name) for each, name in zip(listed, names, strict=True)]
        engine = self.engine
        try:
            engine.add(*generations)
            for generation in generations:
                engine.run_until(functools.partial(getattr, generation, "finish_reason"))
                if generation.error:
                    raise generation.error
        finally:
            engine.abort(*generations)
        return list(map(_completion, generations))

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = 32,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        adapter: str | None = None,
    ) -> Iterator[str]:
        """Yields the text that `generate` would give, in pieces. Closing the iterator ends the work."""
        _ = self.tokenizer
        settings = (max_tokens, temperature, top_k, top_p, seed, stop, ignore_eos, adapter)
        return _pieces(self.engine, self._prepare(prompt, *settings))

    def logits(self, tokens: Prompt, adapter: str | None = None) -> NDArray[np.float32]:
        """`[len(tokens), vocab]`: after each token, the logits of the next."""
        slot = self._adapter_slot(adapter)
        ids = checks.token_ids("tokens", self._encode(tokens), self.vocab_size)
        if len(ids) > self.max_seq_len:
            raise RequestError(
                f"The prompt is too long: it has {len(ids):,} tokens, and this bundle's context holds "
                f"{self.max_seq_len:,}. Shorten it, or build with a larger --max-seq-len."
            )
        pages = self._config.pages_for(len(ids))
        with self._scratch_lock:
            if self._scratch is None or self._scratch.pages <= pages:
                self._scratch = None
                self._scratch = self.new_cache(1 + 2 ** (pages - 1).bit_length())
            table = np.arange(1, pages + 1)[None]
            ragged = prefill_rows(self._config, self._scratch.pages, ids[None], [len(ids)], table)
            ragged.rows[:, ADAPTER] = slot
            return self._run(ragged, self._scratch, decode_rows=False)[0]

    def new_cache(self, pages: int) -> KVCache:
        """An uninitialized cache. Page 0 takes the writes of padding, so sequences use 1 to `pages - 1`."""
        pages = checks.integer("pages", pages, 1)
        sizing.check_fits(self._config, pages, self._session.free_bytes())
        return KVCache(pages, self._session.new_cache(pages), self._session)

    def prefill(
        self, tokens: ArrayLike, seq_lens: ArrayLike, seq_block_ids: ArrayLike, cache: KVCache
    ) -> NDArray[np.float32]:
        """As `prefill_bsN`, for any N: `[N, length, vocab]`. The logits of padding are zero."""
        ragged = prefill_rows(self._config, self._pages(cache), tokens, seq_lens, seq_block_ids)
        return self._run(ragged, cache, decode_rows=False)

    def decode(
        self,
        tokens: ArrayLike,
        seq_lens: ArrayLike,
        start_positions: ArrayLike,
        seq_block_ids: ArrayLike,
        cache: KVCache,
    ) -> NDArray[np.float32]:
        """As `decode_bsN`, for any N: `[N, 1, vocab]`. A sequence of length 0 is padding."""
        pool = self._pages(cache)
        ragged = decode_rows(self._config, pool, tokens, seq_lens, start_positions, seq_block_ids)
        return self._run(ragged, cache, decode_rows=True)

    def _run(self, ragged: Ragged, cache: KVCache, decode_rows: bool) -> NDArray[np.float32]:
        logits = np.zeros((ragged.live.size, self.vocab_size), np.float32)
        places = np.flatnonzero(ragged.live)
        for start in range(0, len(places), self._step_tokens):
            part = slice(start, start + self._step_tokens)
            rows = ragged.rows[part]
            batch = Batch(rows, ragged.pages, np.arange(len(rows), dtype=np.int32), len(rows) * decode_rows)
            logits[places[part]] = self._session.logits(batch, cache._storage)
        return logits.reshape(*ragged.live.shape, self.vocab_size)

    def _pages(self, cache: object) -> int:
        if not isinstance(cache, KVCache) or cache._session is not self._session:
            raise RequestError("cache must come from this model's `new_cache`.")
        return cache.pages

    def _prepare(
        self,
        prompt: Prompt,
        max_tokens: int | None,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int | None,
        stop: str | Sequence[str] | None,
        ignore_eos: bool,
        adapter: str | None,
    ) -> Generation:
        stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
        tokens, slot = self._encode(prompt), self._adapter_slot(adapter)
        request = Request(tokens, max_tokens, temperature, top_k, top_p, seed, stops, ignore_eos, slot)
        return self.engine.prepare(request)

    def _encode(self, prompt: Prompt) -> Sequence[int]:
        return self.tokenizer.encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt

    def _adapter_slot(self, adapter: str | None) -> int:
        if adapter is None:
            return -1
        if not isinstance(adapter, str) or adapter not in self.adapters:
            loaded = f"Loaded: {', '.join(self.adapters)}" if self.adapters else "Give it to `load`"
            raise RequestError(f"No adapter called {adapter!r} is loaded. {loaded}.")
        return self.adapters[adapter]


def _as_prompts(prompts: Any) -> list[Prompt]:
    """A string, or a flat list of ids, is one prompt."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, bytes | Mapping) or not isinstance(prompts, Iterable):
        raise RequestError(f"prompts must be a list of texts or of id lists, not {type(prompts).__name__}.")
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], numbers.Integral) else listed


def _completion(done: Generation) -> Completion:
    text, thoughts = done.read_text(), (text for kind, text in done.read_asides() if kind == "thought")
    return Completion(text, done.token_ids, str(done.finish_reason), "".join(thoughts))


def _pieces(engine: Engine, generation: Generation) -> Iterator[str]:
    seen, finished = len(generation.tokens), False

    def has_news() -> object:
        return len(generation.tokens) > seen or generation.finish_reason

    try:
        engine.add(generation)
        while not finished:
            engine.run_until(has_news)
            seen, finished = len(generation.tokens), generation.finish_reason is not None
            if text := generation.read_text():
                yield text
        if generation.error:
            raise generation.error
    finally:
        engine.abort(generation)
