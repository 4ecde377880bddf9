"""A loaded language model: generating, chatting, scoring and embedding."""

from __future__ import annotations

import functools
import numbers
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import checks
from ..bundle import sizing
from ..bundle.dense import read_dense, through
from ..bundle.file_names import POOLING, TOKENIZER
from ..bundle.manifest import LanguageModel, Manifest
from ..bundle.pooling import read_pooling
from ..completions import results
from ..completions.choices import Parts, prepare_choices
from ..completions.options import ChatOptions, Options, Sampling, answer_rule, as_chat, request_settings
from ..completions.pictures import CallersPictures
from ..completions.results import Completion, Score
from ..completions.stream import Stream
from ..embedding import encode_text, finish_vectors
from ..embedding.texts import Pairs, checked_texts
from ..embedding.vectors import check_embeds, similarities
from ..engine import Engine, Generation, Request
from ..engine.speculation import Speculator
from ..engine.speculation.loader import LoadedProposer
from ..errors import BundleError, RequestError
from ..text.tokenization.loading import load_tokenizer
from ..text.tokenization.tokenizer import Tokenizer
from .forward import ForwardPasses, KVCache
from .rectangular import decode_rows, prefill_rows

if TYPE_CHECKING:
    from ..device.session import Session
    from ..text.chat.prompting import Prompter

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
#: One name for all prompts, or a list with a name or None for each.
Adapters = str | Sequence[str | None] | None


def language_model(folder: Path, manifest: Manifest) -> LanguageModel:
    if manifest.head and not manifest.model:
        raise BundleError(f"{folder} holds a draft head for another model. Give it to --speculate.")
    if manifest.model is None:
        raise BundleError(f"{folder} holds a plain module, not a language model. Use `load_module`.")
    if "entry_points" in manifest.options:
        raise BundleError(
            f"{folder} has only {', '.join(manifest.entry_points)}, which is for another host. "
            "To run it with tank, build it again without --entry-points."
        )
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
        proposer: LoadedProposer | None = None,
        draft_tokens: int | None = None,
    ) -> None:
        self.manifest, self._config = manifest, session.model
        self.vocab_size, self.max_seq_len = self._config.vocab_size, self._config.max_seq_len
        self.page_size = self._config.page_size
        #: The slot of each loaded adapter, by its name.
        self.adapters = {name: slot for slot, name in enumerate(adapters)}
        self._folder, self.pooling = folder, read_pooling(folder)
        self.dense = read_dense(folder, manifest)
        self._step_tokens = session.step_tokens
        self._open: ForwardPasses | None = ForwardPasses(session, self._step_tokens)
        self._streams = weakref.WeakSet[Stream]()
        # It is read now, since the folder may be rebuilt or moved while the model is in use.
        self._tokenizer = load_tokenizer(folder) if TOKENIZER in manifest.files else None
        self._kv_pages, self._max_batch, self._prefix_cache = kv_pages, max_batch, prefix_cache
        self._proposer, self._draft_tokens = proposer, draft_tokens
        self._engine: Engine | None = None
        self._engine_lock = threading.Lock()
        if kv_pages is not None:
            sizing.check_fits(kv_pages, session.rooms())

    def close(self) -> None:
        """Ends its streams. The weights and the cache are freed once other calls in progress have ended."""
        with self._engine_lock:
            self._open = self._engine = self._proposer = None
            for stream in list(self._streams):
                stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _forward(self) -> ForwardPasses:
        if (forward := self._open) is None:
            raise RequestError("The model is closed. Load it again.")
        return forward

    @property
    def _session(self) -> Session:
        return self._forward.session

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
                proposer, rooms = self._proposer, self._session.rooms()
                beside = proposer.page_bytes if proposer else 0
                pages = self._kv_pages or sizing.pages_in(
                    self._config, rooms, self._max_batch, self._step_tokens, beside
                )
                can_accept = "accept" in self._session.entry_points
                speculator = proposer and Speculator(proposer.start(pages), self._draft_tokens, can_accept)
                self._engine = Engine(
                    self._session,
                    self.new_cache(pages)._storage,
                    self._tokenizer,
                    max_batch=self._max_batch,
                    step_tokens=self._step_tokens,
                    prefix_cache=self._prefix_cache,
                    adapter_slots=len(self.adapters),
                    speculation=speculator,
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
        adapter: Adapters = None,
        *,
        n: int = 1,
        **options: Unpack[Options],
    ) -> list[Completion]:
        """`n` completions for each prompt, which is text or token ids. Each is what it would be alone."""
        settings = _named(max_tokens, temperature, top_k, top_p, seed, stop, ignore_eos) | options
        return self._complete(_as_prompts(prompts), False, adapter, n, settings)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        adapter: Adapters = None,
        n: int = 1,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """`n` replies to a conversation, or to each of a list of them. They may fill the context."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._complete(list(messages) if several else [messages], True, adapter, n, options)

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
        **options: Unpack[Options],
    ) -> Stream:
        """Yields the text that `generate` would give, in pieces."""
        settings = _named(max_tokens, temperature, top_k, top_p, seed, stop, ignore_eos) | options
        return self._stream(prompt, False, adapter, settings)

    def stream_chat(
        self, messages: Messages, *, adapter: str | None = None, **options: Unpack[ChatOptions]
    ) -> Stream:
        """Yields the text that `chat` would give, in pieces."""
        return self._stream(messages, True, adapter, options)

    def score(
        self, prompts: Prompt | Iterable[Prompt], *, logprobs: int = 0, adapter: Adapters = None
    ) -> list[Score]:
        """How likely the model finds each prompt's tokens, and the `logprobs` likeliest at each place."""
        self._check_generates()
        count = checks.integer("logprobs", logprobs, 0)
        return list(map(results.score, self._read(_as_prompts(prompts), adapter, prompt_logprobs=count)))

    def embed(self, texts: str | Sequence[str], prompt_name: str | None = None) -> NDArray[np.float32]:
        """A row for each text, or one vector for one text. It is cut if the model has a length for that."""
        if isinstance(texts, str):
            return self.embed([texts], prompt_name)[0]
        pooling = self.pooling
        return self.embed_ids(
            [encode_text(self.tokenizer, pooling, text, prompt_name, pooling.max_seq_len) for text in texts]
        )

    def embed_ids(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """A row for each list of ids, which has its special tokens already."""
        check_embeds(self.pooling)
        return self._pooled(inputs)

    def rerank(self, query: str, documents: Sequence[str]) -> NDArray[np.float32]:
        """A reranker's raw score for each document. A model for embeddings gives the cosine."""
        documents = checked_texts(query, documents)
        if POOLING not in self.manifest.files:
            raise RequestError(f"{self._folder} is neither a reranker nor saved for embeddings.")
        if not self.pooling.reranks:
            vectors = self.embed([query, *documents])
            return similarities(vectors[:1], vectors[1:])
        pairs = Pairs(self.tokenizer, self.pooling, self.engine.context, is_encoder=False)
        return self._pooled([pairs.encode(query, document).ids for document in documents]).reshape(-1)

    def _pooled(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        rows = [each.embedding for each in self._read(list(inputs), None, pooling=self.pooling.mode)]
        pooled = through(self.dense, np.array(rows, np.float32)) if rows else np.empty((0, 0), np.float32)
        return finish_vectors(pooled, self.pooling)

    def logits(self, tokens: Prompt, adapter: str | None = None) -> NDArray[np.float32]:
        """`[len(tokens), vocab]`: after each token, the logits of the next."""
        return self._forward.logits(self._encode(tokens), self._adapter_slot(adapter))

    def new_cache(self, pages: int) -> KVCache:
        """An uninitialized cache. Page 0 takes the writes of padding, so sequences use 1 to `pages - 1`."""
        return self._forward.new_cache(checks.integer("pages", pages, 1))

    def prefill(
        self, tokens: ArrayLike, seq_lens: ArrayLike, seq_block_ids: ArrayLike, cache: KVCache
    ) -> NDArray[np.float32]:
        """As `prefill_bsN`, for any N: `[N, length, vocab]`. The logits of padding are zero."""
        pool = self._forward.pages_of(cache)
        return self._forward.run(prefill_rows(self._config, pool, tokens, seq_lens, seq_block_ids), cache)

    def decode(
        self,
        tokens: ArrayLike,
        seq_lens: ArrayLike,
        start_positions: ArrayLike,
        seq_block_ids: ArrayLike,
        cache: KVCache,
    ) -> NDArray[np.float32]:
        """As `decode_bsN`, for any N: `[N, 1, vocab]`. A sequence of length 0 is padding."""
        pool = self._forward.pages_of(cache)
        ragged = decode_rows(self._config, pool, tokens, seq_lens, start_positions, seq_block_ids)
        return self._forward.run(ragged, cache)

    def _complete(
        self, prompts: list[Any], chat: bool, adapter: Adapters, n: int, options: Mapping[str, Any]
    ) -> list[Completion]:
        named = _with_adapters(prompts, adapter)
        choices = [each for prompt, name in named for each in self._prepare(prompt, chat, name, n, options)]
        self._finish([generation for generation, _ in choices])
        return [
            results.completion(done, parts.read(done.finish_reason), parts.reason(done.finish_reason))
            for done, parts in choices
        ]

    def _stream(self, prompt: Any, chat: bool, adapter: str | None, options: Mapping[str, Any]) -> Stream:
        _ = self.tokenizer  # This raises if there is none.
        stream = Stream(self.engine, *self._prepare(prompt, chat, adapter, 1, options)[0])
        with self._engine_lock:
            _ = self._session  # This raises if the model was closed meanwhile.
            self._streams.add(stream)
        return stream

    def _read(self, prompts: list[Prompt], adapter: Adapters, **wanted: Any) -> list[Generation]:
        """Runs the prompts for their scores or embeddings, and draws no token."""
        generations = [
            self.engine.prepare(Request(self._encode(prompt), 0, adapter=self._adapter_slot(name), **wanted))
            for prompt, name in _with_adapters(prompts, adapter)
        ]
        self._finish(generations)
        return generations

    def _finish(self, generations: list[Generation]) -> None:
        engine = self.engine
        try:
            engine.add(*generations)
            for generation in generations:
                engine.run_until(functools.partial(getattr, generation, "finish_reason"))
                if generation.error:
                    raise generation.error
        finally:
            engine.abort(*generations)

    def _prepare(
        self, prompt: Any, chat: bool, adapter: str | None, n: int, options: Mapping[str, Any]
    ) -> list[tuple[Generation, Parts]]:
        self._check_generates()
        request = Request((), adapter=self._adapter_slot(adapter), **request_settings(options, chat))
        answer, grammar, reading = answer_rule(options), None, None
        tokens: Sequence[int]
        if chat:
            given = CallersPictures(prompt)
            text, form = self._prompter.render(conversation := as_chat(given.messages, options))
            if urls := self._prompter.picture_urls(conversation):
                tokens, pictures = given.prompt(self._prompter.pictures, text, urls, self.max_seq_len)
                request = replace(request, pictures=pictures)
            else:
                tokens = self.tokenizer.template.tokenize(text)
            reading = self._prompter.reading(conversation, text, form, answer, bool(request.stop))
        else:
            tokens, reading = self._encode(prompt), self._prompter.plain(answer) if answer else None
        if reading and reading.lark:
            grammar = self._prompter.grammars.compile(reading.lark, request.stop, reading.budget)
        request = replace(request, prompt=tokens, grammar=grammar)
        generations = prepare_choices(self.engine, request, reading, checks.integer("n", n, 1))
        return [(generation, Parts(generation, reading)) for generation in generations]

    @functools.cached_property
    def _prompter(self) -> Prompter:
        from ..text.chat.prompting import Prompter

        return Prompter(self.tokenizer, self.vocab_size, self._config.eos_token_ids, self._config.tower)

    def _check_generates(self) -> None:
        if self.pooling.headless:
            raise RequestError(f"{self._folder} has no output head, so it only embeds. Use `embed`.")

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


def _with_adapters(prompts: list[Any], adapter: Adapters) -> list[tuple[Any, Any]]:
    names = adapter if isinstance(adapter, list | tuple) else [adapter] * len(prompts)
    if len(names) != len(prompts):
        raise RequestError(f"adapter lists {len(names)} names for {len(prompts)} prompts.")
    return list(zip(prompts, names, strict=True))


def _named(*values: Any) -> dict[str, Any]:
    return dict(zip(Sampling.__annotations__, values, strict=True))
