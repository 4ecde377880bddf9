"""A bundle's language model on its device. Callers check token and page ids; nothing here does."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import Manifest
from ..errors import BundleError, RequestError
from .batch import ADAPTER, Batch, Constraints, Sampled, Sampling
from .steps import Arrays, Cache, CalledSteps, RecordedSteps, Work
from .weights import load_program

__all__ = ["Cache", "Session"]


class Session:
    """Safe to call from several threads: steps run one at a time, and their results are fresh arrays."""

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
        self._adapters: Any = None

    def on_submit(self, callback: Callable[[], None]) -> None:
        """Has the stepping thread call `callback` whenever it starts to wait for the device."""
        self._program.on_submit = callback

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
            if isinstance(self._steps, RecordedSteps):
                self._steps.forget()
            self._adapters = self._program.upload(adapters, "f32")

    def logits(self, batch: Batch, cache: Cache) -> NDArray[np.float32]:
        """`[outputs, vocab]`."""
        return self._run(batch, cache, {}, None)["logits"]

    def sample(
        self,
        batch: Batch,
        cache: Cache,
        sampling: Sampling,
        constraints: Constraints | None = None,
        keep_logits: Sequence[int] = (),
    ) -> Sampled:
        """A token for each output. `keep_logits` lists the outputs whose raw logits are also wanted."""
        arrays: Arrays = {"temperature_top_p": sampling.temperature_top_p, "top_k_seed": sampling.top_k_seed}
        if constraints:
            arrays |= {
                "edit_tokens": constraints.tokens,
                "edits": constraints.edits,
                "mask": constraints.mask,
            }
        results = self._run(batch, cache, arrays, tuple(map(int, keep_logits)))
        return Sampled(results["tokens"], results["logprobs"], results.get("logits"))

    def _run(self, batch: Batch, cache: Cache, more: Arrays, keep_logits: tuple[int, ...] | None) -> Arrays:
        arrays = {"rows": batch.rows, "pages": batch.pages, "outputs": batch.outputs, **more}
        with self._lock:
            adapted = self._adapters is not None and batch.rows[:, ADAPTER].max() >= 0
            return self._steps.run(
                Work(arrays, int(batch.decode_rows), cache, self._adapters if adapted else None, keep_logits)
            )
