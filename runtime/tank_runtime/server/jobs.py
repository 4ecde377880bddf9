"""From a request's body to the generations that answer it, with no long wait for other requests."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

import numpy as np
from numpy.typing import NDArray

from ..completions.choices import prepare_choices
from ..embedding import Encoder
from ..engine import Group, Request
from ..engine.request import Grammar
from ..errors import RequestError
from ..model import Model
from . import routes
from .replies.base import Job
from .requests.planning import Facts, Plan, Planner
from .workers.limiter import Limiter
from .workers.pool import Workers

#: A larger body goes to a worker. So does a smaller one that the planner finds heavy.
_LIGHT_BYTES = 64 << 10
_THREADS = 2
_ENCODED_INPUTS = 32


class Jobs:
    """Work that is sure to be short runs on a thread, and the rest in a process that can be ended."""

    def __init__(self, model: Model | Encoder, name: str, max_batch: int) -> None:
        self._model, self.slots, tokenizer = model, {name: -1}, None
        with contextlib.suppress(RequestError):
            tokenizer = model.tokenizer
        if isinstance(model, Model):
            assert model.manifest.model is not None
            self.slots |= model.adapters
            context, eos = model.engine.context, model.manifest.model.eos_token_ids
        else:
            context, eos = model.max_seq_len, ()
        names, generates = list(self.slots), isinstance(model, Model) and not model.pooling.headless
        self.facts = Facts(tokenizer, names, context, model.vocab_size, eos, model.pooling, generates)
        self._planner, self._workers = Planner(self.facts), Workers(self.facts, max_batch)
        self._threads, self._encoder = Limiter(_THREADS), Limiter(1)

    def close(self) -> None:
        self._workers.close()

    @contextlib.asynccontextmanager
    async def plan(self, route: str, raw: bytes) -> AsyncIterator[tuple[Plan | bytes, Grammar | None]]:
        """The grammar lasts as long as the block."""
        plan = None
        if len(raw) <= _LIGHT_BYTES:
            async with self._threads.turn(len(raw)):
                plan = await asyncio.to_thread(routes.plan, self._planner, route, raw, True)
        if plan:
            yield plan, None
        else:
            async with self._workers.plan(route, raw) as planned:
                yield planned

    async def job(self, plan: Plan, grammar: Grammar | None) -> Job:
        listed = len(plan.body.logit_bias) + len(plan.body.stop_token_ids)
        size = plan.body.n * sum(len(prompt) + 8 * listed + 64 for prompt in plan.prompts)
        if size < 4096 and not plan.body.stop:  # Quicker than the way to a thread and back.
            return self._job(plan, grammar)
        async with self._threads.turn(size // 32):
            return await asyncio.to_thread(self._job, plan, grammar)

    async def encode(self, plan: Plan) -> list[NDArray[np.float32]]:
        """An encoder's vectors. A few are made at a time, so that requests take turns and can be left."""
        assert isinstance(self._model, Encoder)
        vectors: list[NDArray[np.float32]] = []
        for start in range(0, len(plan.prompts), _ENCODED_INPUTS):
            some = plan.prompts[start : start + _ENCODED_INPUTS]
            async with self._encoder.turn():
                vectors.extend(await asyncio.to_thread(self._model.embed_ids, some))
        return vectors

    def _job(self, plan: Plan, grammar: Grammar | None) -> Job:
        assert isinstance(self._model, Model)
        body, generations, group = plan.body, [], Group()
        for prompt in plan.prompts:
            request = Request(
                prompt,
                plan.max_tokens,
                body.temperature,
                # The least share of the likeliest tokens is the likeliest alone.
                max(body.top_k, 0) if body.top_p else 1,
                body.top_p or 1.0,
                body.seed,
                body.stops,
                body.ignore_eos,
                self.slots[plan.model],
                presence_penalty=body.presence_penalty,
                frequency_penalty=body.frequency_penalty,
                repetition_penalty=body.repetition_penalty,
                logit_bias=body.logit_bias,
                logprobs=plan.logprobs,
                grammar=grammar,
                min_p=body.min_p,
                min_tokens=body.min_tokens,
                stop_token_ids=body.stop_token_ids,
                prompt_logprobs=plan.prompt_logprobs,
                pooling=plan.pooling.mode if plan.pooling else None,
            )
            generations += prepare_choices(self._model.engine, request, plan.reading, body.n)
        for generation in generations:
            generation.group = group
        return Job(plan, generations, self.facts.tokenizer)
