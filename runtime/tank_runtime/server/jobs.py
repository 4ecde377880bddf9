"""From a request's body to the generations that answer it, with no long wait for other requests."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ..engine import Generation, Group, Request
from ..engine.request import Grammar
from ..errors import RequestError
from ..model import Model
from . import tools
from .lanes import Lane
from .planning import Facts, Plan, Planner
from .protocol import Body
from .workers import Workers

#: A larger body goes to a worker. So does a smaller one that the planner finds heavy.
_LIGHT_BYTES = 64 << 10
_THREADS = 2


@dataclass(frozen=True)
class Job:
    body: Body
    model: str
    #: `body.n` for each prompt, one prompt after another.
    generations: list[Generation]
    #: If the reply may hold tool calls: a reader for each generation.
    readers: list[tools.CallReader] | None = None


class Jobs:
    """Work that is sure to be short runs on a thread, and the rest in a process that can be ended."""

    def __init__(self, model: Model, name: str, max_batch: int) -> None:
        assert model.manifest.model is not None
        self._model, self._engine = model, model.engine
        self.slots = {name: -1, **model.adapters}
        tokenizer, eos_token_ids = None, model.manifest.model.eos_token_ids
        with contextlib.suppress(RequestError):
            tokenizer = model.tokenizer
        facts = Facts(tokenizer, list(self.slots), self._engine.context, model.vocab_size, eos_token_ids)
        self._planner, self._workers, self._threads = (
            Planner(facts),
            Workers(facts, max_batch),
            Lane(_THREADS),
        )

    def close(self) -> None:
        self._workers.close()

    @contextlib.asynccontextmanager
    async def plan(self, chat: bool, raw: bytes) -> AsyncIterator[tuple[Plan, Grammar | None]]:
        """The grammar lasts as long as the block."""
        plan = None
        if len(raw) <= _LIGHT_BYTES:
            async with self._threads.turn(len(raw)):
                plan = await asyncio.to_thread(self._planner.plan, chat, raw, True)
        if plan:
            yield plan, None
        else:
            async with self._workers.plan(chat, raw) as planned:
                yield planned

    async def job(self, plan: Plan, grammar: Grammar | None) -> Job:
        size = plan.body.n * sum(len(prompt) + 8 * len(plan.body.logit_bias) + 64 for prompt in plan.prompts)
        if size < 4096 and not plan.body.stop:  # Quicker than the way to a thread and back.
            return self._job(plan, grammar)
        async with self._threads.turn(size // 32):
            return await asyncio.to_thread(self._job, plan, grammar)

    def _job(self, plan: Plan, grammar: Grammar | None) -> Job:
        body, generations, group = plan.body, [], Group()
        markup_ids = [self._model.tokenizer.backend.token_to_id(text) for text in plan.markup]
        # The model cannot take a token of call markup. If it spells one out, the reply ends there.
        banned = {
            token: -100.0 for token in markup_ids if token is not None and token < self._model.vocab_size
        }
        # The choices of one seed are not those of the next seed.
        seeds = [None if body.seed is None else body.seed + (choice << 40) for choice in range(body.n)]
        for prompt in plan.prompts:
            request = Request(
                prompt,
                plan.max_tokens,
                body.temperature,
                max(body.top_k, 0),
                body.top_p,
                stop=[*body.stops, *plan.markup],
                ignore_eos=body.ignore_eos,
                adapter=self.slots[plan.model],
                presence_penalty=body.presence_penalty,
                frequency_penalty=body.frequency_penalty,
                repetition_penalty=body.repetition_penalty,
                logit_bias=body.logit_bias | banned,
                logprobs=plan.logprobs,
                grammar=grammar,
            )
            generations += self._engine.prepare_choices(request, seeds)
        for generation in generations:
            generation.group = group
        return Job(body, plan.model, generations, [plan.reader() for _ in seeds] if plan.reader else None)
