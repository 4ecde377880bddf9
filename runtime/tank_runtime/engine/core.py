"""The loop that joins the scheduler to the session."""

from __future__ import annotations

import dataclasses
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal

from .. import checks
from ..bundle.manifest import LanguageModel
from ..errors import DeviceError, NumericError, RequestError
from ..text.detokenizer import Detokenizer
from .generation import Generation
from .packing import pack
from .request import Matcher, Request
from .scheduler import Schedule, Scheduler
from .steering import Steering, constraints, score

if TYPE_CHECKING:
    from ..device.batch import Sampled
    from ..device.session import Cache, PendingStep, Session
    from ..text.tokenizer import Tokenizer

#: A step waits this long for each mask that the last one made due, and no longer than the second for all.
_MASK_SECONDS, _ALL_MASKS_SECONDS = 0.002, 0.05


@dataclasses.dataclass(slots=True)
class Step:
    """What `Engine.submit` has started, for `Engine.commit`."""

    #: Those that ended before it: aborted, or given up by their grammar.
    ended: list[Generation]
    #: None if there was nothing to compute.
    pending: PendingStep | None
    chunks: list[tuple[Generation, int]]
    #: By output row: its generation, and the steering of those that have any.
    sampled: list[Generation]
    steered: dict[int, Steering]


class Engine:
    """Generates for many requests at once.

    Any thread may call `prepare`, `add` and `abort`, and they never wait for a step. Either one thread
    calls `step`, or `submit` and `commit` in turn, while it is `busy`, or any number call `run_until`.
    """

    def __init__(
        self,
        session: Session,
        cache: Cache,
        model: LanguageModel,
        tokenizer: Tokenizer | None,
        *,
        max_batch: int,
        step_tokens: int,
        prefix_cache: bool = True,
        adapter_slots: int = 0,
    ) -> None:
        self._session, self._cache, self._model, self._tokenizer = session, cache, model, tokenizer
        self._adapter_slots = adapter_slots
        page_size = model.page_size
        self._new_scheduler = functools.partial(
            Scheduler, cache.pages, page_size, max_batch, step_tokens, prefix_cache, model.rope_switch
        )
        self.scheduler: Scheduler[Generation] = self._new_scheduler()
        #: The longest sequence, prompt and new tokens together.
        self.context = min(model.max_seq_len, (cache.pages - 1) * page_size)
        self.generated_tokens = 0
        self._added: deque[Generation] = deque()
        self._aborted: deque[Generation] = deque()
        self._live: set[Generation] = set()
        #: Those whose next mask is being computed, and until when a step waits for them.
        self._unmasked: dict[Generation, Matcher] = {}
        self._patience = 0.0
        self._turn, self._stepping = threading.Condition(), False

    @property
    def busy(self) -> bool:
        return bool(self._added or self._live)

    @property
    def queued(self) -> int:
        """How many sequences wait to run."""
        return len(self._added) + len(self.scheduler.waiting)

    def prepare(self, request: Request) -> Generation:
        """Checks a request against the model. Nothing runs until the result is given to `add`."""
        return self.prepare_choices(request, [request.seed])[0]

    def prepare_choices(self, request: Request, seeds: Iterable[int | None]) -> list[Generation]:
        """As `prepare`, for the same request with each seed."""
        prompt = checks.token_ids("The prompt", request.prompt, self._model.vocab_size).tolist()
        if len(prompt) >= self.context:
            limit, remedy = "this bundle's context", "build with a larger --max-seq-len"
            if len(prompt) < self._model.max_seq_len:
                limit, remedy = f"a KV cache of {self._cache.pages:,} pages", "raise kv_pages (--kv-pages)"
            raise RequestError(
                f"The prompt is too long: it has {len(prompt):,} tokens, and {limit} holds {self.context:,}, "
                f"the reply included. Shorten it, or {remedy}."
            )
        if request.adapter >= self._adapter_slots:
            raise RequestError(f"There is no adapter in slot {request.adapter}.")
        if (largest := max(request.logit_bias, default=0)) >= self._model.vocab_size:
            raise RequestError(
                f"logit_bias holds {largest}, but token ids run from 0 to {self._model.vocab_size - 1}."
            )
        if request.stop and self._tokenizer is None:
            raise RequestError("This bundle has no tokenizer, so it cannot look for stop strings.")
        detokenizer = None
        if self._tokenizer:
            detokenizer = Detokenizer(self._tokenizer, prompt, request.stop, request.markup)
        return [
            Generation(
                request if seed is request.seed else dataclasses.replace(request, seed=seed),
                prompt.copy(),
                self.context,
                self._model.eos_token_ids,
                detokenizer and detokenizer.twin(),
            )
            for seed in seeds
        ]

    def add(self, *generations: Generation) -> None:
        self._added.extend(generations)

    def abort(self, *generations: Generation) -> None:
        """Ends those that have not finished. The next step frees their pages before it computes anything."""
        self._aborted.extend([generation for generation in generations if not generation.finish_reason])

    def step(self) -> list[Generation]:
        """Runs the model once, and returns the generations that gained a token or finished."""
        return self.commit(self.submit())

    def submit(self) -> Step:
        """Schedules a step and gives it to the device, without waiting for it."""
        try:
            ended = self._take_requests() if self._added or self._aborted else []
            if self._unmasked:
                ended += self._await_masks()
            schedule = self.scheduler.schedule()
            if self._unmasked:
                schedule = self._without_unmasked(schedule)
            if not (schedule.decode_rows or schedule.chunks):
                return Step(ended, None, [], [], {})
            batch, sampling, sampled = pack(schedule, self.scheduler.page_size)
            if steered := {row: each.steering for row, each in enumerate(sampled) if each.steering}:
                changes = constraints(steered, len(sampled), self._model.vocab_size)
                top = max(sampled[row].request.logprobs or 0 for row in steered)
                pending = self._session.submit(batch, self._cache, sampling, changes, _scored(steered), top)
            else:
                pending = self._session.submit(batch, self._cache, sampling)
            return Step(ended, pending, schedule.chunks, sampled, steered)
        except BaseException as error:
            self._start_over(error)
            raise

    def commit(self, step: Step) -> list[Generation]:
        """Waits for a step and takes in its tokens. Returns what `step` does."""
        try:
            if step.pending:
                self._take_tokens(step, step.pending.wait())
            return step.ended + step.sampled
        except BaseException as error:
            self._start_over(error)
            raise

    def run_until(self, ready: Callable[[], object]) -> None:
        """Steps until `ready()` is true. While one thread steps for everybody, the others wait."""
        while True:
            mine = False
            try:
                with self._turn:
                    while self._stepping and not ready():
                        self._turn.wait()
                    if ready():
                        return
                    self._stepping = mine = True
                self.step()
            finally:
                if mine:
                    with self._turn:
                        self._stepping = False
                        self._turn.notify_all()

    def _take_requests(self) -> list[Generation]:
        # Aborts are read first, so that each one's request has been added by the time it is applied.
        aborted = dict.fromkeys(self._aborted.popleft() for _ in range(len(self._aborted)))
        while self._added:
            self._live.add(self._added[0])
            self.scheduler.add(self._added.popleft())
        ended = {generation: None for generation in aborted if generation in self._live}
        if ended:
            self.scheduler.remove_all(ended)
        for generation in ended:
            self._unmasked.pop(generation, None)
            self._end(generation, "abort")
        return list(ended)

    def _await_masks(self) -> list[Generation]:
        """Returns the generations whose grammar has given up."""
        deadline, self._patience = time.monotonic() + min(self._patience, _ALL_MASKS_SECONDS), 0.0
        failed = []
        for generation, matcher in list(self._unmasked.items()):
            try:
                matcher.wait(max(0.0, deadline - time.monotonic()))
                if not matcher.mask:
                    continue
            except RequestError as error:
                generation.error = error
                self._finish(generation, "error")
                failed.append(generation)
            del self._unmasked[generation]
        return failed

    def _without_unmasked(self, schedule: Schedule[Generation]) -> Schedule[Generation]:
        decode_rows = [single for single in schedule.decode_rows if single not in self._unmasked]
        chunks = [chunk for chunk in schedule.chunks if chunk[0] not in self._unmasked]
        if not (decode_rows or chunks):
            self._patience = _MASK_SECONDS
        return Schedule(decode_rows, chunks)

    def _take_tokens(self, step: Step, result: Sampled) -> None:
        sampled, steered, vocab_size = step.sampled, step.steered, self._model.vocab_size
        tokens, logprobs, commit = result.tokens.tolist(), result.logprobs.tolist(), self.scheduler.commit
        if result.logits is not None or result.scores is not None:
            for kept, row in enumerate(_scored(steered)):
                if math.isfinite(logprobs[row]) and 0 <= tokens[row] < vocab_size:
                    count = min(sampled[row].request.logprobs or 0, vocab_size)
                    logprobs[row], top = score(result, kept, tokens[row], count)
                    if top:
                        sampled[row].top_logprobs.append(top)
        self.generated_tokens += len(sampled)
        for prompt, count in step.chunks:
            if prompt.computed + count < len(prompt.tokens):
                self.scheduler.advance(prompt, count)
        for generation, token, logprob in zip(sampled, tokens, logprobs, strict=False):
            length = len(generation.tokens)
            if not (math.isfinite(logprob) and 0 <= token < vocab_size):
                generation.error = NumericError(
                    f"The model's logits at position {length - 1} are not finite. "
                    "`tank verify BUNDLE` names the first layer at fault."
                )
                self._finish(generation, "error")
                continue
            generation.logprobs.append(logprob)
            commit(generation, token)
            if token in generation.end_tokens or (generation.watches_text and generation.detokenize(False)):
                self._finish(generation, "stop")
            elif length + 1 == generation.limit:
                self._finish(generation, "length")
        for row, steering in steered.items():
            if not sampled[row].finish_reason:
                try:
                    steering.accept(tokens[row])
                except RequestError as error:
                    sampled[row].error = error
                    self._finish(sampled[row], "error")
                    continue
                if steering.matcher and not steering.matcher.mask:
                    self._unmasked[sampled[row]] = steering.matcher
                    self._patience += _MASK_SECONDS

    def _finish(self, generation: Generation, reason: Literal["stop", "length", "error"]) -> None:
        self.scheduler.remove(generation)
        self._end(generation, reason)

    def _end(self, generation: Generation, reason: Literal["stop", "length", "abort", "error"]) -> None:
        if generation.watches_text and generation.detokenize(final=True) and reason == "length":
            reason = "stop"
        generation.finish_reason = reason
        self._live.remove(generation)

    def _start_over(self, cause: BaseException) -> None:
        """After a step that broke off, neither the pages nor their accounts can be trusted."""
        self.scheduler = self._new_scheduler()
        self._unmasked.clear()
        live, self._live = self._live, set()
        for generation in live:
            if not generation.finish_reason:
                generation.error = DeviceError(f"A step of the model did not finish: {cause!r}")
                generation.finish_reason = "error"
        while self._added and self._added[0].finish_reason:
            self._added.popleft()


def _scored(steered: dict[int, Steering]) -> list[int]:
    """The output rows whose raw logits are wanted."""
    return [row for row, steering in steered.items() if steering.needs_logits]
