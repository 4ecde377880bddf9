"""A bundle's language model on its device. Callers check token and page ids; nothing here does."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle import sizing
from ..bundle.manifest import ITEM_BYTES, Manifest
from ..errors import BundleError, RequestError
from ..machine.driver import Driver
from .batch import (
    ADAPTER,
    MOST_DRAFT_TOKENS,
    MOST_SCORES,
    PLACE_FIELDS,
    ROW_FIELDS,
    Acceptance,
    Batch,
    Constraints,
    Sampled,
    Sampling,
    Scoring,
    proposal_slot,
)
from .hal import NUMPY_TYPES
from .program import Program, forward_entry
from .steps import TOKEN_LIST, Arrays, Cache, Call, CalledSteps, Collect, Plan, RecordedSteps, Shapes, Steps
from .tower import TowerSession
from .weights import load_program

__all__ = ["Cache", "PendingStep", "Session"]

#: Waits for the tokens of a step, polling every so many seconds. Call it before the next are asked for.
PendingStep = Callable[[float], Sampled]


class Session:
    """One thread at a time may run steps: `forward`, then `sample` once or more. Any may call `logits`.

    Neither of the two waits for the device, so the next `forward` can follow before the tokens are read.
    """

    #: How many batches can be in flight, each on a stage of its own.
    stages = 1
    #: Whether a long step copies experts from the host, and so takes about as long whatever its rows.
    streams_experts = False
    #: Whether every step takes the entry point that can record a range of layers.
    _by_layer = False
    #: `load_tower` sets this.
    tower: TowerSession | None = None

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        *,
        threads: int | None = None,
        random_weights: int | None = None,
        driver: Driver | None = None,
    ) -> None:
        if manifest.model is None:
            raise BundleError(f"{folder} does not hold a language model.")
        self._start(manifest, load_program(folder, manifest, threads, random_weights, driver))

    def _start(self, manifest: Manifest, program: Program) -> None:
        assert manifest.model
        self.model, self._dtype = manifest.model, manifest.options.get("dtype")
        # A stage takes it in `prepare`, which is also reached from methods that hold it.
        self.lock = threading.RLock()
        self.program, self._page_bytes = program, manifest.model.page_bytes
        self.step_tokens = sizing.step_size(program.device.driver.is_gpu)
        #: The kinds of GPU that it runs on, in words.
        self.gpus = {program.device.driver.description()} if program.device.driver.is_gpu else set()
        tuned = manifest.compiled is not None and manifest.compiled.tuned
        runner = RecordedSteps if tuned else CalledSteps
        #: Each has tensors of its own, so that `logits` can come between the phases of a step.
        self.steps, self._logits_steps = runner(self.program), runner(self.program)
        #: A bundle of an earlier release lacks some entry points, and then runs without what they offer.
        self.entry_points = frozenset(manifest.entry_points)
        #: Whether to queue a step before the last is read. A CPU has no core to spare for that.
        self.overlaps = "feed" in self.entry_points and tuned and self.program.device.driver.runs_in_order
        # The kernels that take a run's rows one at a time came with `feed`.
        self._splits_runs = "feed" in self.entry_points and not self.model.recurrent
        self._scores = tuned and "score" in manifest.entry_points
        self._adapters: Any = None
        #: So much of the device's free memory lies beyond what `gpu_memory` allows.
        self.withheld = 0

    def load_tower(self, folder: Path, manifest: Manifest) -> None:
        """Loads the model's tower onto the device that samples, if it has one and tank's kernels."""
        manifest = manifest.on(self.program.device.driver)
        if self.model.tower and manifest.compiled and manifest.compiled.tuned:
            self.tower = TowerSession(folder, manifest, self.program, self.lock)

    @property
    def feature_words(self) -> int:
        """The width of `PictureRows.features`."""
        assert self.model.tower
        return (1 + len(self.model.tower.taps)) * self.model.width * ITEM_BYTES[str(self._dtype)] // 4

    def rooms(self) -> list[sizing.Room]:
        """What each device has left for the cache. The last one is the device that samples."""
        driver = self.program.device.driver
        free = driver.free_bytes()
        return [sizing.Room(driver.is_gpu, free and max(0, free - self.withheld), self._page_bytes)]

    def new_cache(self, pages: int) -> Cache:
        with self.lock:
            return Cache(self.program, self.model, pages)

    def set_adapters(self, adapters: NDArray[np.float32]) -> None:
        """Replaces the adapters: `[slots, rank, width]`, laid out as the manifest's `lora_sites` say."""
        widths = self.model.lora_widths
        if (
            adapters.dtype != np.float32
            or adapters.ndim != 3
            or adapters.shape[2] not in widths
            or not adapters.size
        ):
            raise RequestError(f"Adapters must be float32 [slots, rank, {widths[0]}].")
        with self.lock:
            self.steps.forget()
            self._logits_steps.forget()
            self._adapters = self.program.device.upload(adapters, "f32")

    def logits(self, batch: Batch, cache: Cache) -> NDArray[np.float32]:
        """Runs a batch apart from the engine's steps, and returns `[outputs, vocab]`."""
        with self.lock:
            self._forward(self._logits_steps, batch, cache, ())
            return self._fetch_logits(batch)

    def release_logits_buffers(self) -> None:
        with self.lock:
            self._logits_steps.forget()
            self._logits_steps = type(self._logits_steps)(self.program)

    def forward(self, batch: Batch, cache: Cache, streams: tuple[int, ...] = ()) -> Callable[[], None] | None:
        """Starts a step. It keeps the residual stream that enters each layer of `streams`, as "stream.N".

        A model in stages returns what has to be called before `sample`.
        """
        with self.lock:
            self._forward(self.steps, batch, cache, streams)
        return None

    def hidden(self, cache: Cache, row_count: int, rows: Sequence[int]) -> NDArray[np.float32]:
        """The final hidden states of these rows of the latest step, which must have kept its last stream."""
        with self.lock:
            shape, last = (self.steps.padded(row_count), self.model.width), f"stream.{self.model.layers}"
            plan = Plan([Call(self.program, "hidden", [last], ["hidden"])], {last: shape, "hidden": shape})
            self.steps.submit(cache, ("hidden", shape), lambda: plan, {})
            hidden = self.steps.fetch("hidden", rows, shape[1], NUMPY_TYPES[str(self._dtype)])
        return hidden.astype(np.float32)

    def scores_on_device(self, top: int | None) -> bool:
        """Whether the device ranks `top` tokens. If not, logits are fetched before the next `forward`."""
        return self._scores and top is not None and top <= MOST_SCORES

    def sample(
        self,
        cache: Cache,
        sampling: Sampling,
        constraints: Constraints | None = None,
        scoring: Scoring | None = None,
    ) -> PendingStep:
        """Starts to draw a token for each output of the latest `forward`."""
        given: Arrays = {"temperature_top_p": sampling.temperature_top_p, "top_k_seed": sampling.top_k_seed}
        outputs, edits = len(sampling.top_k_seed), 0
        if constraints:
            given |= {"edit_tokens": constraints.tokens, "edits": constraints.edits, "mask": constraints.mask}
            edits = self.steps.padded_list(constraints.tokens.shape[1])
        if sampling.min_p_gap is not None:
            given["min_p_gap"] = sampling.min_p_gap
        on_device = scoring is not None and self.scores_on_device(scoring.top)
        if scoring and on_device and scoring.given is not None:
            given["given"] = scoring.given.clip(0)
        padded = self.steps.padded(outputs)
        plan = functools.partial(self._plan_sampling, given, padded, edits, on_device)
        with self.lock:
            collect = self.steps.submit(cache, ("sample", padded, edits, on_device, *given), plan, given)

        def wait(poll_seconds: float) -> Sampled:
            got = collect(poll_seconds)
            result = Sampled(got["tokens"][:outputs].copy(), got["logprobs"][:outputs].copy())
            if scoring and on_device:
                result.best, result.scores = got["best"][scoring.kept], got["scores"][scoring.kept]
                if scoring.given is not None:
                    forced = scoring.given[scoring.kept, None] >= 0
                    result.scores = np.where(forced, got["given_scores"][scoring.kept], result.scores)
            elif scoring:
                with self.lock:
                    result.logits = self.steps.fetch(
                        "logits", scoring.kept, self.model.vocab_size, np.float32
                    )
            return result

        return wait

    def padded_sizes(self, batch: Batch) -> tuple[int, int, int, int]:
        """The padded sizes of its rows, pages and outputs, and the entry point's `decode_rows`."""
        steps, rows = self.steps, self.steps.padded(len(batch.rows))
        one_by_one = batch.decode_rows + (batch.short_run_rows if self._splits_runs else 0)
        if batch.decode_rows == len(batch.rows):
            scalar = rows
        elif one_by_one == len(batch.rows):
            # Given the count of all rows, the kernels would assume that no two share a sequence.
            scalar = rows + (2 if batch.short_run_rows >= batch.decode_rows else 1)
        else:
            # Attention can take any row singly, but a recurrent layer only one that is alone.
            # Nor can attention take a picture's row singly, if that sees ahead.
            down = self.model.recurrent or batch.pictures is not None
            scalar = min(steps.padded(one_by_one, down), rows - 1)
        return rows, steps.padded_list(len(batch.pages)), steps.padded(len(batch.outputs)), scalar

    def padded_proposals(self, acceptance: Acceptance | None) -> int:
        return self.steps.padded_list(len(acceptance.proposals) + MOST_DRAFT_TOKENS) if acceptance else 0

    def add_accept(self, plan: Plan, name: str, proposals: int) -> str:
        """Corrects a tensor for the accepted ones of so many `proposals`, and returns the result's name."""
        if not proposals:
            return name
        sources, result = f"sources.{name}", f"accepted.{name}"
        plan.shapes |= dict.fromkeys((sources, result), plan.shapes[name])
        plan.shapes |= {"proposals": (proposals,), "tokens": TOKEN_LIST}
        arguments = [name, sources, "proposals", "tokens"]
        plan.calls.append(Call(self.program, "accept", arguments, [result], flat=True))
        return result

    def add_feed(self, plan: Plan, rows: str) -> str:
        """Fills in the rows' tokens from the device's list, and returns the result's name."""
        plan.shapes |= {f"fed.{rows}": plan.shapes[rows], "tokens": TOKEN_LIST}
        plan.calls.append(Call(self.program, "feed", [rows, "tokens"], [f"fed.{rows}"]))
        return f"fed.{rows}"

    def _fetch_logits(self, batch: Batch) -> NDArray[np.float32]:
        return self._logits_steps.fetch(
            "logits", range(len(batch.outputs)), self.model.vocab_size, np.float32
        )

    def _is_adapted(self, batch: Batch) -> bool:
        return self._adapters is not None and bool(batch.rows[:, ADAPTER].max() >= 0)

    def _forward(self, steps: Steps, batch: Batch, cache: Cache, streams: tuple[int, ...]) -> Collect:
        key, given = self._forward_inputs(batch, streams)
        return steps.submit(
            cache, ("forward", *key), functools.partial(self._plan_forward, cache, *key), given
        )

    def _forward_inputs(self, batch: Batch, streams: tuple[int, ...]) -> tuple[tuple[Any, ...], Arrays]:
        """The arguments of `_plan_forward`, which decide the recording, and the arrays that it is given."""
        expected = batch.acceptance.expected if batch.acceptance else None
        key = (
            *self.padded_sizes(batch),
            self.padded_proposals(batch.acceptance),
            0 if expected is None else self.steps.padded_list(len(expected)),
            batch.fed,
            self.steps.padded(len(batch.pictures.features)) if batch.pictures else 0,
            self._is_adapted(batch),
            streams,
        )
        given = {"rows": batch.rows, "pages": batch.pages, "outputs": batch.outputs}
        if acceptance := batch.acceptance:
            given |= {"proposals": acceptance.proposals, "sources.rows": acceptance.of_rows(batch.rows)}
        if expected is not None:
            given["expected"] = expected
        if pictures := batch.pictures:
            given |= {"features": pictures.features, "places": pictures.places}
        return key, given

    def _plan_forward(
        self, cache: Cache, rows: int, pages: int, outputs: int, decode_rows: int,
        proposals: int, expected: int, fed: bool, features: int, adapted: bool, streams: Collection[int],
    ) -> Plan:  # fmt: skip
        shapes: Shapes = {"rows": (rows, ROW_FIELDS), "pages": (pages,), "outputs": (outputs,)}
        held = {f"pool.{i}": view for i, view in enumerate(cache.views)}
        held |= {"adapters": self._adapters} if adapted else {}
        # A layer reads one stream and writes the next, so two buffers do for all that are not kept.
        layers = range(self.model.layers + 1 if streams or features or self._by_layer else 0)
        kept = [f"stream.{i}" if i in streams else f"passing.{i % 2}" for i in layers]
        shapes |= {
            "logits": (outputs, self.model.vocab_size),
            **dict.fromkeys(kept, (rows, self.model.width)),
        }
        plan = Plan([], shapes, held)
        if expected:
            shapes["expected"], plan.inside["expected"] = (expected,), ("tokens", proposal_slot(0, 0))
        table = self.add_feed(plan, self.add_accept(plan, "rows", proposals)) if fed else "rows"
        entry = forward_entry(bool(kept), bool(features), adapted)
        arguments = [table, "pages", "outputs", *held]
        if features:
            shapes |= {"features": (features, self.feature_words), "places": (rows, PLACE_FIELDS)}
            arguments += ["features", "places"]
        plan.calls.append(Call(self.program, entry, arguments, ["logits", *kept], [decode_rows]))
        return plan

    def _plan_sampling(self, given: Arrays, outputs: int, edits: int, on_device: bool) -> Plan:
        shapes: Shapes = {name: (outputs, *array.shape[1:]) for name, array in given.items()}
        shapes |= {"logits": (outputs, self.model.vocab_size), "tokens": (outputs,), "logprobs": (outputs,)}
        calls, logits = [], "logits"
        wanted: dict[str, type] = {"tokens": np.int32, "logprobs": np.float32}
        for entry, arguments in (("constrain", ["edit_tokens", "edits", "mask"]), ("trim", ["min_p_gap"])):
            if arguments[0] in given:
                calls.append(Call(self.program, entry, [logits, *arguments], [logits := f"{entry}ed"]))
                shapes[logits] = shapes["logits"]
        if edits:
            shapes |= {"edit_tokens": (outputs, edits), "edits": (outputs, edits, 2)}
        calls.append(Call(self.program, "sample", [logits, "temperature_top_p", "top_k_seed"], [*wanted]))
        for tokens, scores in (("tokens", "scores"), ("given", "given_scores")):
            if on_device and tokens in shapes:
                calls.append(Call(self.program, "score", ["logits", tokens], ["best", scores]))
                shapes |= {"best": (outputs, MOST_SCORES), scores: (outputs, 1 + MOST_SCORES)}
                wanted |= {"best": np.int32, scores: np.float32}
        return Plan(calls, shapes, wanted=wanted)
