"""A bundle's language model on its device. Callers check token and page ids; nothing here does."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import Manifest
from ..errors import BundleError, RequestError
from .batch import ADAPTER, MOST_SCORES, Batch, Constraints, Sampled, Sampling
from .steps import Arrays, Cache, CalledSteps, Collect, RecordedSteps, Work
from .weights import load_program

__all__ = ["Cache", "PendingStep", "Session"]


class PendingStep:
    """A step that the device has been given."""

    __slots__ = ("_collect", "_lock", "_outcome")

    def __init__(self, collect: Collect, lock: threading.Lock) -> None:
        self._collect: Collect | None = collect
        self._lock = lock

    def wait(self) -> Sampled:
        return Sampled(**self.results())

    def results(self) -> Arrays:
        """Waits for them. They are handed over, so ask once."""
        with self._lock:
            self.settle()
        outcome = self._outcome
        del self._outcome
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def settle(self) -> None:
        """Under the session's lock, takes the results out of the buffers that all steps share."""
        if self._collect:
            try:
                self._outcome: Arrays | Exception = self._collect()
            except Exception as error:  # It belongs to the step's owner, and this may be another thread.
                self._outcome = error
            self._collect = None


class Session:
    """Safe to call from several threads: steps run one at a time, and their results are fresh arrays.

    Whoever needs the device next first waits for the pending step, whose owner then finds its results ready.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        *,
        threads: int | None = None,
        random_weights: int | None = None,
    ) -> None:
        if manifest.model is None:
            raise BundleError(f"{folder} does not hold a language model.")
        self._model, self._lock = manifest.model, threading.Lock()
        self._program = load_program(folder, manifest, threads, random_weights)
        tuned = manifest.compiled and manifest.compiled.tuned
        self._steps = (
            RecordedSteps(self._program, self._model.vocab_size) if tuned else CalledSteps(self._program)
        )
        #: Bundles of format version 1 have no such entry point.
        self._scores = bool(tuned) and "score" in manifest.entry_points
        self._adapters: Any = None
        self._latest: PendingStep | None = None

    def free_bytes(self) -> int | None:
        return self._program.free_bytes()

    def new_cache(self, pages: int) -> Cache:
        with self._lock:
            return Cache(self._program, self._model.pools, pages)

    def set_adapters(self, adapters: NDArray[np.float32]) -> None:
        """Replaces the adapters: `[slots, rank, lora_width]`, laid out as the manifest's `lora_sites` say."""
        if (
            adapters.dtype != np.float32
            or adapters.shape[2:] != (self._model.lora_width,)
            or not adapters.size
        ):
            raise RequestError(f"Adapters must be float32 [slots, rank, {self._model.lora_width}].")
        with self._lock:
            if self._latest:
                self._latest.settle()
            if isinstance(self._steps, RecordedSteps):
                self._steps.forget()
            self._adapters = self._program.upload(adapters, "f32")

    def logits(self, batch: Batch, cache: Cache) -> NDArray[np.float32]:
        """`[outputs, vocab]`."""
        return self._submit(batch, cache, {}, range(len(batch.outputs))).results()["logits"]

    def submit(
        self,
        batch: Batch,
        cache: Cache,
        sampling: Sampling,
        constraints: Constraints | None = None,
        keep_logits: Sequence[int] = (),
        top: int | None = None,
    ) -> PendingStep:
        """Starts a step that samples each output. `keep_logits` lists those whose raw logits come too.

        With `top`, the scores of that many of the likeliest tokens may come instead.
        """
        arrays: Arrays = {"temperature_top_p": sampling.temperature_top_p, "top_k_seed": sampling.top_k_seed}
        if constraints:
            arrays |= {
                "edit_tokens": constraints.tokens,
                "edits": constraints.edits,
                "mask": constraints.mask,
            }
        scored = self._scores and bool(keep_logits) and top is not None and top <= MOST_SCORES
        return self._submit(batch, cache, arrays, keep_logits, scored)

    def _submit(
        self, batch: Batch, cache: Cache, more: Arrays, keep_logits: Sequence[int], scored: bool = False
    ) -> PendingStep:
        arrays = {"rows": batch.rows, "pages": batch.pages, "outputs": batch.outputs, **more}
        with self._lock:
            if self._latest:
                self._latest.settle()
            adapted = self._adapters is not None and batch.rows[:, ADAPTER].max() >= 0
            adapters = self._adapters if adapted else None
            work = Work(arrays, int(batch.decode_rows), cache, adapters, keep_logits, scored)
            self._latest = PendingStep(self._steps.submit(work), self._lock)
            return self._latest
