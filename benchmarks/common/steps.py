"""Times single steps and single prompts of a loaded model, with every token reaching Python."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tank_runtime.engine import Generation, Request
from tank_runtime.model import Model

CONTEXT, STEPS = 1024, 40
#: The host sees a queued step end up to 0.2 ms late, so each of these samples is the mean of several steps.
_SAMPLES = 5
RANDOM = np.random.default_rng(0)


class Milliseconds(NamedTuple):
    median: float
    least: float
    most: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ms ({self.least:.2f} to {self.most:.2f})"


def repeated(work: Callable[[], object], repeats: int, warm: int = 2) -> Milliseconds:
    """The `warm` rounds may record commands, and do not count."""
    times = []
    for _ in range(warm + repeats):
        before = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - before))
    return Milliseconds(statistics.median(times[warm:]), min(times[warm:]), max(times[warm:]))


def start(model: Model, batch: int, length: int, max_tokens: int | None, **options: Any) -> list[Generation]:
    """Returns when each prompt has its first token."""
    engine, prompts = model.engine, RANDOM.integers(model.vocab_size, size=(batch, length)).tolist()
    generations = [engine.prepare(Request(p, max_tokens, **{"ignore_eos": True} | options)) for p in prompts]
    engine.add(*generations)
    engine.run_until(lambda: all(each.logprobs or each.error for each in generations))
    if failed := [each for each in generations if each.error]:
        sys.exit(f"A request failed: {failed[0].error}")
    return generations


def prefill_time(model: Model, length: int) -> Milliseconds:
    return repeated(lambda: start(model, 1, length, 1), *(7, 2) if length <= 2048 else (3, 1))


def step_time(
    model: Model, batch: int, context: int = CONTEXT, steps: int = STEPS, **options: Any
) -> Milliseconds:
    generations = start(model, batch, context, None, **options)
    each = max(1, steps // _SAMPLES)
    times = repeated(lambda: [model.engine.step() for _ in range(each)], _SAMPLES, -(-4 // each))
    if ended := [each for each in generations if each.finish_reason]:
        sys.exit(f"A request ended: {ended[0].error}")
    model.engine.abort(*generations)
    model.engine.run_until(lambda: not model.engine.busy)
    return Milliseconds(*(took / each for took in times))
