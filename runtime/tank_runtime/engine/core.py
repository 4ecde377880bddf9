"""The loop that joins the scheduler to the device: schedule, run, and take in the tokens."""

from __future__ import annotations

import dataclasses
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from ..errors import DeviceError, NumericError, RequestError, StageLostError
from ..text.detokenizer import Detokenizer
from .encoding import PictureEncoder
from .generation import FinishReason, Generation
from .limits import Limits
from .masks import LateMasks
from .packing import Packed
from .prompt_outputs import PromptReader, prompt_readers
from .request import Request
from .sampling import Draw
from .scheduler import Scheduler
from .speculation import Speculation
from .state import StateCache

if TYPE_CHECKING:
    from ..device.session import Cache, Session
    from ..text.tokenization.tokenizer import Tokenizer

#: After a step of up to so many rows, the time to wake a sleeping thread would show, so the host spins.
_SHORT_ROWS, _POLL_SECONDS = 64, 1e-4
#: A sequence that has outlived more stages than this may be what ends them.
_MOST_LOSSES = 2


class _Forward(NamedTuple):
    """A forward pass that the device has been given."""

    packed: Packed
    readers: list[PromptReader]
    #: For a model in stages, this waits for the earlier ones and starts the last.
    finish: Callable[[], None] | None


class Step(NamedTuple):
    """What `Engine.submit` has started, for `Engine.commit`."""

    packed: Packed
    readers: list[PromptReader]
    draw: Draw


class Engine:
    """Generates for many requests at once.

    Any thread may call `prepare`, `add` and `abort`, and they never wait for a step. Either one thread
    calls `step`, or `submit` and `commit` in turn, while it is `busy`, or any number call `run_until`.

    On a GPU the forward pass of the next step is queued before this one's tokens are read, and gets them on
    the device. Sampling is queued apart, once the host knows the penalties and masks.

    A model in stages has a forward pass in flight for each. A step finishes the oldest.
    """

    scheduler: Scheduler[Generation]
    #: The forward pass of the next step, if that was queued ahead.
    _queued: _Forward | None
    #: The forward passes that the scheduler has accounted for and no step has finished, the oldest first.
    _in_flight: deque[_Forward]
    _live: set[Generation]
    #: The generations that have ended since the last commit, in order.
    _ended: dict[Generation, None]

    def __init__(
        self,
        session: Session,
        cache: Cache,
        tokenizer: Tokenizer | None,
        *,
        max_batch: int,
        step_tokens: int,
        prefix_cache: bool = True,
        adapter_slots: int = 0,
        speculation: Speculation | None = None,
    ) -> None:
        self._session, self._cache, self._tokenizer = session, cache, tokenizer
        self._max_batch, self._step_tokens = max_batch, max(step_tokens, max_batch)
        self._prefix_cache = prefix_cache
        self.speculation = speculation or Speculation()
        # A proposer works from the step before, so with one a single batch passes through the stages.
        self._depth = 1 if speculation else session.stages
        self._overlaps_proposals = session.stages == 1 or not speculation
        #: Whether a step takes about as long whatever its rows, so that shortening it would gain nothing.
        self.prefers_long_steps = session.streams_experts
        self.generated_tokens = 0
        self.encoder: PictureEncoder | None = None
        if session.model.tower and session.tower:
            self.encoder = PictureEncoder(
                session.tower, session.model.tower, session.feature_words, prefix_cache
            )
        self._added: deque[Generation] = deque()
        self._aborted: deque[Generation] = deque()
        self._turn, self._stepping = threading.Condition(), False
        self._reset()
        #: The longest sequence, prompt and new tokens together.
        self.context = min(session.model.max_seq_len, self.scheduler.state.longest)
        self._limits = Limits(session, self.context, cache.pages, adapter_slots, tokenizer is not None)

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
        (prompt, pictures), detokenizer = self._limits.checked_prompt(request), None
        if self._tokenizer:
            detokenizer = Detokenizer(
                self._tokenizer, prompt, request.stop, request.markup, request.min_tokens
            )
        return [
            Generation(
                request if seed is request.seed else dataclasses.replace(request, seed=seed),
                prompt.copy(),
                self.context,
                self._session.model.eos_token_ids,
                detokenizer and detokenizer.twin(),
                pictures,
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

    def submit(self) -> Step | None:
        """Gives a step to the device, without waiting for it. Returns None if there is nothing to compute."""
        try:
            while len(self._in_flight) < self._depth and (
                forward := self._take_queued() or self._start_forward()
            ):
                self._advance(forward.packed)
                self._in_flight.append(forward)
            if not self._in_flight:
                return None
            packed, readers, finish = self._in_flight.popleft()
            if finish:
                finish()
                # Some may have been aborted or preempted on the way.
                drawing = packed.drawing.items()
                packed.drawing = {row: each for row, each in drawing if each.pending_row is not None}
            step = Step(packed, readers, Draw(self._session, self._cache, packed, packed.drawing, readers))
            if self._can_queue_next(step):
                self._queued = self._start_forward(unread=packed)
            return step
        except StageLostError as error:
            self._compute_again(error)
            return None
        except BaseException as error:
            self._fail_all(error)
            raise

    def commit(self, step: Step | None) -> list[Generation]:
        """Waits for a step and takes in its tokens. Returns what `step` does."""
        try:
            drew: list[Generation] = []
            if step:
                packed, readers, draw = step
                draw.wait(_POLL_SECONDS if self._queued or len(packed.batch.rows) > _SHORT_ROWS else 0)
                for reader in readers:
                    reader.read(draw.result, self._fail)
                for row, generation in packed.drawing.items():
                    # One that was aborted or preempted meanwhile has no pending row, and drops its token.
                    if generation.pending_row is not None:
                        self._append(generation, draw, row)
                        drew.append(generation)
                self.speculation.accept(self.scheduler, packed, draw, drew, self._append, self._await_mask)
            ended, self._ended = self._ended, {}
            return list(ended | dict.fromkeys(drew)) if ended else drew
        except BaseException as error:
            self._fail_all(error)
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

    def _start_forward(self, unread: Packed | None = None) -> _Forward | None:
        """Schedules a step and queues its forward pass, which may follow a step that is still `unread`."""
        if self._added or self._aborted:
            self._take_requests()
        if unread is None:
            self._masks.wait(self._fail)
        schedule = self._masks.without_late(self.scheduler.schedule(self._awaited(), self._depth))
        if self.encoder:
            self.encoder.report_failures(self._fail)
        if not (schedule.decodes or schedule.chunks):
            return None
        packed = self.speculation.pack(self.scheduler, schedule, unread)
        if self.encoder:
            self.encoder.add_to(packed)
        readers, streams = prompt_readers(self._session, self._cache, packed), self.speculation.streams
        for reader in readers:
            streams += reader.streams
        return _Forward(packed, readers, self._session.forward(packed.batch, self._cache, streams))

    def _awaited(self) -> set[Generation]:
        """The generations that cannot go on before a pass in flight has given its results."""
        awaited: set[Generation] = set()
        for packed, readers, _ in self._in_flight:
            awaited.update(packed.drawing.values())
            if readers:
                awaited.update(each for each, _ in packed.spans() if each.wanted_end)
        return awaited

    def _take_queued(self) -> _Forward | None:
        """The forward pass that was queued ahead, if it still computes something that is wanted."""
        forward, self._queued = self._queued, None
        if forward is None:
            return None
        self.speculation.resume(forward.packed)
        self._masks.wait(self._fail)
        packed, late = forward.packed, self._masks.late
        packed.drawing = {
            row: each for row, each in packed.drawing.items() if each.pages and each not in late
        }
        return forward if packed.drawing or packed.runs else None

    def _advance(self, packed: Packed) -> None:
        """Records what the device has been given, so that the next step can be scheduled at once."""
        advance = self.scheduler.state.advance
        for row, generation in packed.drawing.items():
            advance(generation, len(generation.tokens))
            generation.pending_row = row
        for run in packed.runs:
            if run.generation.pending_row is not None:
                run.generation.pending_proposals = len(run.proposals)
            elif run.end < len(run.generation.tokens) and run.generation.pages:
                advance(run.generation, run.end)

    def _can_queue_next(self, step: Step) -> bool:
        """Whether the next forward pass needs nothing from this step but its tokens."""
        return (
            self._session.overlaps
            and self._overlaps_proposals
            and self.speculation.allows_queueing(self.scheduler, step.packed)
            and not (step.readers or step.draw.fetches_logits)
            # A row that was queued ahead and then cannot be drawn from has to be computed a second time.
            and (self.scheduler.state.can_rewind or not step.draw.may_stall)
        )

    def _take_requests(self) -> None:
        # Aborts are read first, so that each one's request has been added by the time it is applied.
        aborted = dict.fromkeys(self._aborted.popleft() for _ in range(len(self._aborted)))
        while self._added:
            self._live.add(self._added[0])
            self.scheduler.add(self._added.popleft())
        if ended := {generation: None for generation in aborted if generation in self._live}:
            self.scheduler.remove_all(ended)
            for generation in ended:
                self._end(generation, "abort")

    def _append(self, generation: Generation, draw: Draw, row: int) -> None:
        """Gives a generation the token that was drawn in `row`, which may end it."""
        generation.pending_row, generation.pending_proposals = None, 0
        try:
            reason = generation.append(draw.tokens[row], draw.logprobs[row], draw.top_logprobs.get(row))
        except (NumericError, RequestError) as error:
            return self._fail(generation, error)
        if generation.logprobs:
            self.generated_tokens += 1
        if reason:
            self.scheduler.remove(generation)
            self._end(generation, reason)
        elif generation.logits_processors:
            self._masks.watch(generation)

    def _await_mask(self, generation: Generation) -> bool:
        return self._masks.wait_for(generation, self._fail)

    def _fail(self, generation: Generation, error: Exception) -> None:
        if not generation.finish_reason:
            generation.error = error
            self.scheduler.remove(generation)
            self._end(generation, "error")

    def _end(self, generation: Generation, reason: FinishReason) -> None:
        generation.finish(reason)
        self._live.remove(generation)
        self._ended[generation] = None
        self._masks.forget(generation)
        self.speculation.forget(generation)
        if self.encoder:
            self.encoder.forget(generation)

    def _reset(self) -> None:
        self.scheduler = Scheduler(self._empty_state(), self._max_batch, self._step_tokens)
        self._masks, self._live, self._ended = LateMasks(), set(), {}
        if self.encoder:
            self.encoder.reset()
            self.scheduler.fit_pictures = self.encoder.fit

    def _empty_state(self) -> StateCache:
        """Forgets all that has been given to the device."""
        self._queued, self._in_flight = None, deque()
        self.speculation.reset()
        model, pages, pinned = self._session.model, self._cache.pages, self.speculation.pinned_parts
        return StateCache(model, pages, self._step_tokens, self._prefix_cache, pinned)

    def _compute_again(self, loss: StageLostError) -> None:
        """A stage has lost its cache. A sequence starts over, unless that has happened to it too often."""
        for generation in self.scheduler.running:
            generation.losses += 1
        for generation in list(self._live):
            if not loss.is_back or generation.losses > _MOST_LOSSES:
                self._fail(generation, loss)
        self.scheduler.restart(self._empty_state())

    def _fail_all(self, cause: BaseException) -> None:
        """After a step that broke off, neither the pages nor their accounts can be trusted."""
        live = self._live
        self._reset()
        for generation in live:
            if not generation.finish_reason:
                generation.error = DeviceError(f"A step of the model did not finish: {cause!r}")
                generation.finish_reason = "error"
        while self._added and self._added[0].finish_reason:
            self._added.popleft()
