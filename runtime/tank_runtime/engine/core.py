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
from ..device.batch import Scoring
from ..errors import DeviceError, NumericError, RequestError
from ..text.detokenizer import Detokenizer
from . import prompts
from .generation import Generation
from .packing import Packed, Run, pack
from .request import Matcher, Request
from .scheduler import Schedule, Scheduler
from .steering import Steering, constraints, reach, score

if TYPE_CHECKING:
    from ..device.batch import Sampled
    from ..device.session import Cache, PendingStep, Session
    from ..text.tokenization.tokenizer import Tokenizer
    from .speculation import Speculation

#: A step waits this long for each mask that the last one made due, and no longer than the second for all.
_MASK_SECONDS, _ALL_MASKS_SECONDS = 0.002, 0.05
#: The time to wake a thread matters if the device waits, after a step of up to so many rows.
_SHORT_ROWS, _NAP_SECONDS = 64, 1e-4


@dataclasses.dataclass(slots=True)
class Step:
    """What `Engine.submit` has started, for `Engine.commit`."""

    packed: Packed
    #: The rows that go into embeddings.
    pooled: dict[Generation, range]
    #: By output: the steering of the generations that have any.
    steered: dict[int, Steering] = dataclasses.field(default_factory=dict)
    scoring: Scoring | None = None
    pending: PendingStep | None = None


class Engine:
    """Generates for many requests at once.

    Any thread may call `prepare`, `add` and `abort`, and they never wait for a step. Either one thread
    calls `step`, or `submit` and `commit` in turn, while it is `busy`, or any number call `run_until`.

    On a GPU the forward pass of the next step is queued before this one's tokens are read, and gets them on
    the device. Sampling is queued apart, once the host knows the penalties and masks.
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
        speculation: Speculation | None = None,
    ) -> None:
        self._session, self._cache, self._model, self._tokenizer = session, cache, model, tokenizer
        self._adapter_slots, self.speculation = adapter_slots, speculation
        limits = cache.pages, model.page_size, max_batch, step_tokens, prefix_cache, model.rope_switch
        windows = speculation.proposer.windows(model.part_windows) if speculation else model.part_windows
        self._new_scheduler = functools.partial(Scheduler, *limits, windows)
        self.scheduler: Scheduler[Generation] = self._new_scheduler()
        #: The longest sequence, prompt and new tokens together.
        self.context = min(model.max_seq_len, self.scheduler.longest)
        self.generated_tokens = 0
        #: A step whose forward pass is queued, and those that an abort or a grammar ended meanwhile.
        self._ahead: Step | None = None
        self._ended: list[Generation] = []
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
        if len(prompt) + (request.max_tokens != 0) > self.context:
            limit, remedy = "this bundle's context", "build with a larger --max-seq-len"
            if self.context < self._model.max_seq_len > len(prompt):
                limit, remedy = f"a KV cache of {self._cache.pages:,} pages", "raise kv_pages (--kv-pages)"
            raise RequestError(
                f"The prompt is too long: it has {len(prompt):,} tokens, and {limit} holds {self.context:,}, "
                f"the reply included. Shorten it, or {remedy}."
            )
        if request.adapter >= self._adapter_slots:
            raise RequestError(f"There is no adapter in slot {request.adapter}.")
        for name, tokens in (("logit_bias", request.logit_bias), ("stop_token_ids", request.stop_token_ids)):
            if (largest := max(tokens, default=0)) >= self._model.vocab_size:
                raise RequestError(
                    f"{name} holds {largest}, but token ids run from 0 to {self._model.vocab_size - 1}."
                )
        if (request.min_p or request.pooling) and not self._session.is_current:
            what = "min_p" if request.min_p else "An embedding"
            raise RequestError(f"{what} needs a bundle of this release. Run `tank build BUNDLE -o NEW`.")
        if request.stop and self._tokenizer is None:
            raise RequestError("This bundle has no tokenizer, so it cannot look for stop strings.")
        detokenizer = None
        if self._tokenizer:
            detokenizer = Detokenizer(
                self._tokenizer, prompt, request.stop, request.markup, request.min_tokens
            )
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

    def submit(self) -> Step | None:
        """Gives a step to the device, without waiting for it. None if there is nothing to compute."""
        try:
            step, self._ahead = self._ahead, None
            if step and self._unmasked:
                self._await_masks()
            if not (step and self._still_wanted(step.packed)) and not (step := self._start()):
                return None
            packed = step.packed
            self._sample(step, packed.drawing, bool(packed.scored))
            self._advance(packed)
            if self._session.overlaps and self._can_be_followed(step):
                self._ahead = self._start(ahead=True)
            return step
        except BaseException as error:
            self._start_over(error)
            raise

    def commit(self, step: Step | None) -> list[Generation]:
        """Waits for a step and takes in its tokens. Returns what `step` does."""
        try:
            changed = self._take_results(step) if step else []
            ended, self._ended = self._ended, []
            return ended + changed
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

    def _start(self, ahead: bool = False) -> Step | None:
        """Schedules a step and queues its forward pass."""
        if self._added or self._aborted:
            self._take_requests()
        if self._unmasked and not ahead:
            self._await_masks()
        schedule = self.scheduler.schedule()
        if self._unmasked:
            schedule = self._without_unmasked(schedule)
        if not (schedule.decode_rows or schedule.chunks):
            return None
        speculation, streams = self.speculation, tuple[int, ...]()
        proposed = speculation.propose(self.scheduler, schedule) if speculation and not ahead else {}
        packed = pack(schedule, proposed, self._session.is_current and not self._model.recurrent)
        step = Step(packed, prompts.pooled_rows(packed))
        if speculation:
            streams = speculation.proposer.streams
        self._session.forward(packed.batch, self._cache, streams + (self._model.layers,) * bool(step.pooled))
        return step

    def _still_wanted(self, packed: Packed) -> bool:
        """Of a step that was queued ahead. It drops those that have ended since, or whose mask is late."""
        late = self._unmasked
        packed.drawing = {i: each for i, each in packed.drawing.items() if each.pages and each not in late}
        return bool(packed.drawing or packed.runs)

    def _sample(self, step: Step, drawing: dict[int, Generation], scores_prompts: bool = False) -> None:
        step.steered = {row: each.steering for row, each in drawing.items() if each.steering}
        packed, steered = step.packed, step.steered
        outputs, changes, step.scoring = len(packed.batch.outputs), None, None
        packed.sampling.reach = reach(steered, outputs) if steered else None
        if steered or scores_prompts:
            changes = constraints(steered, outputs, self._model.vocab_size)
            kept = [row for row, steering in steered.items() if steering.needs_logits]
            scoring = Scoring(kept, max((steered[row].top for row in kept), default=0))
            scoring = prompts.with_prompts(scoring, packed) if scores_prompts else scoring
            step.scoring = scoring if scoring.kept else None
        step.pending = self._session.sample(self._cache, packed.sampling, changes, step.scoring)

    def _advance(self, packed: Packed) -> None:
        advance, drawing = self.scheduler.advance, packed.drawing
        for row, generation in drawing.items():
            advance(generation, len(generation.tokens) - generation.computed)
            generation.awaited = ~row
        for run in packed.runs:
            if run.start + run.known < len(run.generation.tokens) and run.generation.pages:
                advance(run.generation, run.known)

    def _can_be_followed(self, step: Step) -> bool:
        """Whether the next forward pass needs nothing from this step but its tokens."""
        if step.scoring and (step.packed.scored or not self._session.scores_on_device(step.scoring.top)):
            return False
        # A sequence whose mask is late computes its position again, which a recurrent state cannot.
        if self._model.recurrent and any(steering.matcher for steering in step.steered.values()):
            return False
        return not (step.pooled or self._model.rope_switch or (self.speculation and self.speculation.active))

    def _take_requests(self) -> None:
        # Aborts are read first, so that each one's request has been added by the time it is applied.
        aborted = dict.fromkeys(self._aborted.popleft() for _ in range(len(self._aborted)))
        while self._added:
            self._live.add(self._added[0])
            self.scheduler.add(self._added.popleft())
        ended = {generation: None for generation in aborted if generation in self._live}
        if ended:
            self.scheduler.remove_all(ended)
        for generation in ended:
            self._end(generation, "abort")
        self._ended += ended

    def _await_masks(self) -> None:
        deadline, self._patience = time.monotonic() + min(self._patience, _ALL_MASKS_SECONDS), 0.0
        for generation in list(self._unmasked):
            self._await_mask(generation, max(0.0, deadline - time.monotonic()))

    def _await_mask(self, generation: Generation, seconds: float) -> bool:
        """Whether it can draw its next token. Its grammar may also give up."""
        if matcher := self._unmasked.get(generation):
            try:
                matcher.wait(seconds)
            except RequestError as error:
                self._fail(generation, error)
                self._ended.append(generation)
                return False
            if not matcher.mask:
                return False
            del self._unmasked[generation]
        return True

    def _without_unmasked(self, schedule: Schedule[Generation]) -> Schedule[Generation]:
        decode_rows = [single for single in schedule.decode_rows if single not in self._unmasked]
        chunks = [chunk for chunk in schedule.chunks if chunk[0] not in self._unmasked]
        if not (decode_rows or chunks):
            self._patience = _MASK_SECONDS
        return Schedule(decode_rows, chunks)

    def _take_results(self, step: Step) -> list[Generation]:
        packed = step.packed
        assert step.pending
        result = step.pending(_NAP_SECONDS * (bool(self._ahead) or len(packed.batch.rows) > _SHORT_ROWS))
        failed = []
        if step.pooled:
            prompts.take_embeddings(
                step.pooled, functools.partial(self._session.hidden, self._cache, len(packed.batch.rows))
            )
        if packed.scored and step.scoring:
            first = len(step.scoring.kept) - sum(count for _, _, count in packed.scored)
            failed = prompts.take_scores(packed, result, first, self._model.vocab_size)
        for generation in failed:
            if not generation.finish_reason:
                self._fail(generation, _not_finite(len(generation.prompt_logprobs)))

        # One that was aborted or preempted meanwhile awaits nothing. It draws the same token when it is back.
        drawing = {row: each for row, each in packed.drawing.items() if each.awaited}
        changed, proposed = (
            list(drawing.values()),
            {run.generation: run for run in packed.runs if run.proposals},
        )
        while drawing := self._take_tokens(step, result, drawing, proposed):
            self._sample(step, drawing)
            result = step.pending(0)
        if self.speculation:
            self.speculation.observe(packed, changed)
        for generation in changed if self.speculation or self._model.rope_switch else ():
            if generation.pages:
                accepted = len(generation.tokens) - 1 - generation.computed
                self.scheduler.settle(generation, 0 if self._model.recurrent else accepted)
        return changed + failed

    def _take_tokens(
        self, step: Step, result: Sampled, drawing: dict[int, Generation], proposed: dict[Generation, Run]
    ) -> dict[int, Generation]:
        """Gives each its token, and the next for as long as it draws what was proposed.

        Returns those whose next draw has to be made again, with the steering that they now have.
        """
        tokens, logprobs, again = result.tokens.tolist(), result.logprobs.tolist(), dict[int, Generation]()
        kept = {row: i for i, row in enumerate(step.scoring.kept)} if step.scoring else {}
        for row, generation in drawing.items():
            generation.awaited = 0
            while self._take_token(generation, tokens[row], logprobs[row], result, kept.get(row)):
                run = proposed.get(generation)
                place = len(generation.tokens) - 1 - run.start - run.known if run else 0
                if not run or place == len(run.proposals) or run.proposals[place] != tokens[row]:
                    break
                row += 1
                if generation.steering:
                    again |= {row: generation} if self._await_mask(generation, _MASK_SECONDS) else {}
                    break
        return again

    def _take_token(
        self, generation: Generation, token: int, logprob: float, result: Sampled, kept: int | None
    ) -> bool:
        """Whether it goes on."""
        tokens, vocab_size, steering = generation.tokens, self._model.vocab_size, generation.steering
        if not (math.isfinite(logprob) and 0 <= token < vocab_size):
            return self._fail(generation, _not_finite(len(tokens) - 1))
        if len(tokens) == generation.limit:
            return self._finish(generation, "length")
        if steering and kept is not None:
            logprob, ranked = score(result, kept, token, min(steering.top, vocab_size))
            generation.top_logprobs += [ranked] * bool(ranked)
        self.generated_tokens += 1
        generation.logprobs.append(logprob)
        tokens.append(token)
        if token in generation.end_tokens or (generation.watches_text and generation.detokenize(False)):
            return self._finish(generation, "stop")
        if len(tokens) == generation.limit:
            return self._finish(generation, "length")
        if steering:
            try:
                steering.accept(token)
            except RequestError as error:
                return self._fail(generation, error)
            if steering.matcher and not steering.matcher.mask:
                self._unmasked[generation] = steering.matcher
                self._patience += _MASK_SECONDS
        return True

    def _fail(self, generation: Generation, error: Exception) -> Literal[False]:
        generation.error = error
        return self._finish(generation, "error")

    def _finish(self, generation: Generation, reason: Literal["stop", "length", "error"]) -> Literal[False]:
        self.scheduler.remove(generation)
        self._end(generation, reason)
        return False

    def _end(self, generation: Generation, reason: Literal["stop", "length", "abort", "error"]) -> None:
        if generation.watches_text and generation.detokenize(final=True) and reason == "length":
            reason = "stop"
        generation.finish_reason = reason
        self._live.remove(generation)
        self._unmasked.pop(generation, None)
        if self.speculation:
            self.speculation.proposer.forget(generation)

    def _start_over(self, cause: BaseException) -> None:
        """After a step that broke off, neither the pages nor their accounts can be trusted."""
        self.scheduler, self._ahead, self._ended = self._new_scheduler(), None, []
        self._unmasked.clear()
        if self.speculation:
            self.speculation.proposer.start_over()
        live, self._live = self._live, set()
        for generation in live:
            if not generation.finish_reason:
                generation.error = DeviceError(f"A step of the model did not finish: {cause!r}")
                generation.finish_reason = "error"
        while self._added and self._added[0].finish_reason:
            self._added.popleft()


def _not_finite(position: int) -> NumericError:
    return NumericError(
        f"The model's logits at position {position} are not finite. "
        "`tank verify BUNDLE` names the first layer at fault."
    )
