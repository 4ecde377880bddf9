"""From a request's body to the generations that answer it, with no long wait for other requests."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hashlib
from collections.abc import AsyncIterator

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..bundle.file_names import POOLING
from ..completions.choices import prepare_choices
from ..embedding import Encoder
from ..engine import Group, Request
from ..engine.request import Grammar
from ..errors import RequestError
from ..model import Model
from . import routes
from .pictures import Pictures
from .replies.base import Job
from .requests.pictures import NotFetched
from .requests.planning import Facts, Plan, Planner
from .settings import Settings
from .workers.limiter import Limiter
from .workers.pool import Workers

#: A larger body goes to a worker. So does a smaller one that the planner finds heavy.
_LIGHT_BYTES = 64 << 10
_THREADS = 2
_ENCODED_INPUTS = 32


class Jobs:
    """Work that is sure to be short runs on a thread, and the rest in a process that can be ended."""

    def __init__(self, model: Model | Encoder, settings: Settings) -> None:
        self._model, self._shares_cache, tokenizer = model, settings.share_prefix_cache, None
        #: By the name that requests use, each adapter's slot. The model alone has -1.
        self.slots = {settings.name: -1}
        with contextlib.suppress(RequestError):
            tokenizer = model.tokenizer
        if isinstance(model, Model):
            assert model.manifest.model is not None
            self.slots |= model.adapters
            config = model.manifest.model
            context, eos, tower = model.engine.context, config.eos_token_ids, config.tower
        else:
            context, eos, tower = model.max_seq_len, (), None
        names, generates = list(self.slots), isinstance(model, Model) and not model.pooling.headless
        sampling = settings.sampling or model.manifest.sampling
        self.facts = Facts(
            tokenizer, names, context, model.vocab_size, eos, model.pooling, generates, sampling, tower,
            scores=POOLING in model.manifest.files, is_encoder=isinstance(model, Encoder),
        )  # fmt: skip
        self._planner, self._workers = Planner(self.facts), Workers(self.facts, settings.max_batch)
        self._threads, self._encoder = Limiter(_THREADS), Limiter(1)
        self._pictures = Pictures(self._workers, settings.allowed_media_domains)

    def close(self) -> None:
        self._pictures.close()
        self._workers.close()

    @contextlib.asynccontextmanager
    async def plan(
        self, route: str, raw: bytes, credential: bytes
    ) -> AsyncIterator[tuple[Plan | bytes, Grammar | None]]:
        """The grammar and the pictures last as long as the block."""
        plan = None
        if len(raw) <= _LIGHT_BYTES:
            async with self._threads.turn(len(raw)):
                plan = await asyncio.to_thread(routes.plan, self._planner, route, raw, True)
        if plan:
            yield plan, None
        else:
            async with contextlib.AsyncExitStack() as stack:
                yield await self._plan_in_worker(route, raw, credential, stack)

    async def _plan_in_worker(
        self, route: str, raw: bytes, credential: bytes, stack: contextlib.AsyncExitStack
    ) -> tuple[Plan | bytes, Grammar | None]:
        try:
            plan, grammar = await stack.enter_async_context(self._workers.plan(route, raw, credential))
        except NotFetched as missing:
            files = await self._pictures.fetch(missing.names, stack)
            plan, grammar = await stack.enter_async_context(self._workers.plan(route, raw, credential, files))
        if isinstance(plan, Plan) and plan.pictures:
            plan.tiles = await self._pictures.decode(plan.pictures, self._cache_salt(plan, credential), stack)
            plan.pictures = []
        return plan, grammar

    async def job(self, plan: Plan, grammar: Grammar | None, credential: bytes) -> Job:
        listed = len(plan.body.logit_bias) + len(plan.body.stop_token_ids)
        size = plan.body.n * sum(len(prompt) + 8 * listed + 64 for prompt in plan.prompts)
        # This is quicker than the way to a thread and back.
        if size < 4096 and not (plan.body.stop or plan.tiles):
            return self._job(plan, grammar, credential)
        async with self._threads.turn(size // 32):
            return await asyncio.to_thread(self._job, plan, grammar, credential)

    async def encode(self, plan: Plan) -> NDArray[np.float32]:
        """An encoder makes a few vectors at a time, so that requests take turns and can be cancelled."""
        assert isinstance(self._model, Encoder)
        vectors: list[NDArray[np.float32]] = []
        for start in range(0, len(plan.prompts), _ENCODED_INPUTS):
            some = slice(start, start + _ENCODED_INPUTS)
            async with self._encoder.turn():
                vectors.append(
                    await asyncio.to_thread(self._model.outputs, plan.prompts[some], plan.second_texts[some])
                )
        return np.concatenate(vectors)

    def _job(self, plan: Plan, grammar: Grammar | None, credential: bytes) -> Job:
        assert isinstance(self._model, Model)
        body, engine, sampling = plan.body, self._model.engine, dict(plan.sampling)
        if sampling.get("top_k") == -1:
            sampling["top_k"] = 0
        if sampling.get("top_p") == 0:  # The smallest share of the likeliest tokens is the likeliest alone.
            sampling |= {"top_k": 1, "top_p": 1.0}
        generations, group = [], Group()
        for prompt in plan.prompts:
            request = Request(
                prompt,
                plan.max_tokens,
                seed=body.seed,
                stop=body.stops,
                ignore_eos=body.ignore_eos,
                adapter=self.slots[plan.model],
                logit_bias=body.logit_bias,
                logprobs=plan.logprobs,
                grammar=grammar,
                min_tokens=body.min_tokens,
                stop_token_ids=body.stop_token_ids,
                prompt_logprobs=plan.prompt_logprobs,
                pooling=plan.pooling.mode if plan.pooling else None,
                cache_salt=self._cache_salt(plan, credential),
                pictures=plan.tiles,
                **sampling,
            )
            generations += prepare_choices(engine, request, plan.reading, body.n)
        for generation in generations:
            generation.group = group
        twins = []
        if plan.logprobs is not None:
            for first in generations[:: body.n]:
                twins += engine.prepare_choices(
                    dataclasses.replace(first.request, grammar=None), range(body.n)
                )
        return Job(plan, generations, self.facts.tokenizer, twins, dense=self._model.dense)

    def _cache_salt(self, plan: Plan, credential: bytes) -> bytes:
        """Without this, `cached_tokens` and timing would let one client confirm another's prompt."""
        owner = [] if self._shares_cache else [credential, plan.end_user]
        return hashlib.sha256(msgspec.json.encode([plan.body.cache_salt, *owner])).digest()
