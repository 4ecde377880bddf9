"""The replies of one model in this process."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

import msgspec

from ..bundle.file_names import PARAMETERS
from ..embedding import Encoder
from ..engine.request import Grammar
from ..model import Model
from ..model.loader import check_draft_tokens, open_bundle
from .backend import Piece, Sizes, Usage
from .driver import Driver
from .errors import ApiError, as_api_error, queue_full
from .jobs import Jobs
from .metrics import Metrics
from .replies.base import BaseReply, Job
from .requests.bodies import MAX_CHOICES
from .requests.planning import Plan
from .routes import ROUTES, tokens
from .settings import Settings

#: Between the pieces of a large reply, other requests and the engine's thread get Python's lock.
_PAUSE_SECONDS = 0.002


class Service:
    def __init__(self, model: Model | Encoder, settings: Settings) -> None:
        self._model, self._name, self._created = model, settings.name, int(time.time())
        self._jobs = Jobs(model, settings)
        #: An encoder has no engine to drive.
        self._driver = Driver(model.engine) if isinstance(model, Model) else None
        self._metrics = Metrics(self._driver)
        self._capacity, self._admitted = settings.max_batch + settings.max_queue, 0

    @classmethod
    def load(cls, settings: Settings, opener: Callable[..., Any] | None = None) -> Service:
        """`opener` is that of `open_bundle`."""
        check_draft_tokens(settings.speculate, settings.draft_tokens)
        model = open_bundle(
            settings.bundle,
            settings.kv_pages,
            settings.adapters,
            settings.placement,
            settings.threads,
            settings.max_batch,
            settings.prefix_cache,
            settings.speculate,
            settings.draft_tokens,
            opener=opener,
        )
        return cls(model, settings)

    @property
    def healthy(self) -> bool:
        return self._driver is None or self._driver.healthy

    def sizes(self) -> Sizes:
        model = self._model
        weights = file.size if (file := model.manifest.files.get(PARAMETERS)) else 0
        if not (isinstance(model, Model) and model.manifest.model):
            return Sizes(self._jobs.facts.context, 0, 0, weights)
        config, pool = model.manifest.model, model.engine.scheduler.pool
        pages = pool.capacity // pool.parts
        cache = (pages + 1) * config.page_bytes
        return Sizes(self._jobs.facts.context, pages * config.page_size, cache, weights + cache)

    def close(self) -> None:
        if self._driver:
            self._driver.close()
        self._jobs.close()

    async def reply(
        self, route: str, body: bytes = b"", credential: bytes = b""
    ) -> AsyncGenerator[Piece, None]:
        if route == "health":
            if not self.healthy:
                raise ApiError(503, "The latest step of the model failed. The server's log has the cause.")
            yield Piece(b'{"status":"ok"}')
        elif route == "metrics":
            yield Piece(self._metrics.render())
        elif route == "models":
            yield Piece(self._models())
        elif route == "tokenizer":
            yield Piece(tokens.describe(self._jobs.facts))
        else:
            async with contextlib.aclosing(self._generate(route, body, credential)) as pieces:
                async for piece in pieces:
                    yield piece

    def _models(self) -> bytes:
        common = {"object": "model", "created": self._created, "owned_by": "tank"}
        common["max_model_len"] = self._jobs.facts.context
        models = [
            {"id": name, "parent": None if slot < 0 else self._name, **common}
            for name, slot in self._jobs.slots.items()
        ]
        return msgspec.json.encode({"object": "list", "data": models})

    async def _generate(self, route: str, raw: bytes, credential: bytes) -> AsyncGenerator[Piece, None]:
        arrival, outcome = time.perf_counter(), "disconnected"
        try:
            async with contextlib.AsyncExitStack() as stack:
                with self._admit(1):
                    plan, grammar = await stack.enter_async_context(self._jobs.plan(route, raw, credential))
                if isinstance(plan, bytes):
                    outcome = "completed"
                    yield Piece(plan)
                    return
                job, reply, news = await self._start(route, plan, grammar, credential, stack)
                usage: Usage | None = job.usage
                self._metrics.first_token.observe(time.perf_counter() - arrival)
                while True:
                    news.clear()
                    last = reply.read()
                    if reply.finished:
                        break
                    if last:
                        yield Piece(last, plan.body.stream, usage)
                        usage = None
                    await (asyncio.sleep(_PAUSE_SECONDS) if reply.behind else news.wait())
            outcome = "completed"
            self._metrics.duration.observe(time.perf_counter() - arrival)
            yield Piece(last, plan.body.stream, job.usage, reply.to_store)
        except Exception as error:
            refusal = as_api_error(error)
            outcome = "failed" if refusal.status >= 500 else "refused"
            raise refusal from None
        finally:
            self._metrics.requests.labels(outcome).inc()

    async def _start(
        self,
        route: str,
        plan: Plan,
        grammar: Grammar | None,
        credential: bytes,
        stack: contextlib.AsyncExitStack,
    ) -> tuple[Job, BaseReply, asyncio.Event]:
        """Returns at the first token. The work lasts as long as `stack`, and sets the event as it goes."""
        most = min(MAX_CHOICES, self._capacity) if plan.pooling else plan.sequences
        stack.enter_context(self._admit(min(plan.sequences, most)))
        if self._driver is None:
            job = Job(plan, [], None, encoded=await self._jobs.encode(plan))
            return job, ROUTES[route].reply(job), asyncio.Event()
        job = await self._jobs.job(plan, grammar, credential)
        news = stack.enter_context(self._driver.running(job.generations, plan.body.stream))
        await news.wait()
        return job, ROUTES[route].reply(job), news

    @contextlib.contextmanager
    def _admit(self, sequences: int) -> Iterator[None]:
        if sequences > self._capacity:
            raise ApiError(400, f"This server takes at most {self._capacity} sequences at once.", "n")
        if self._admitted + sequences > self._capacity:
            raise queue_full()
        self._admitted += sequences
        try:
            yield
        finally:
            self._admitted -= sequences
