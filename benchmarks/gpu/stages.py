"""Times a model in stages on one GPU, against the same model whole, and estimates several GPUs from that.

    python -m benchmarks.gpu.stages FOLDER [BUNDLE ...] [--build-only TARGET]

Stages on one GPU have their own streams and hand their rows on through host memory, as those of different
GPUs do. One sequence uses the stages in turn, so its time here is the estimate for as many GPUs. Under load
the stages here share one GPU, so the estimate is that many times the rate. Weights are seeded, and the
results in stages must be those of the whole model.
"""

from __future__ import annotations

import gc
import statistics
import sys
import time
from pathlib import Path

import tank_runtime
from benchmarks.common.gpu_bundles import chosen_bundles
from benchmarks.common.steps import Milliseconds, prefill_time, start
from tank_runtime.model import Model

BUILDS = {
    "bf16": ("llama-3.1-8b", {}),
    "fp8": ("llama-3.1-8b", {"quant": "fp8"}),
    "70b-fp8": ("llama-3.1-70b", {"quant": "fp8"}),
}
PAGES, CONTEXT, STREAMS, MOST_COST = 600, 1024, 32, 0.05


def token_time(model: Model, batch: int, context: int = CONTEXT, tokens: int = 40) -> Milliseconds:
    """The time in which each of `batch` sequences gains a token, over five rounds."""
    engine, times = model.engine, []
    generations = start(model, batch, context, None)
    for _ in range(6):
        goal, before = engine.generated_tokens + batch * tokens, time.perf_counter()
        while engine.generated_tokens < goal:
            engine.step()
            if not engine.busy:
                sys.exit(f"The requests ended: {generations[0].error}")
        times.append(1e3 * (time.perf_counter() - before) / tokens)
    engine.abort(*generations)
    engine.run_until(lambda: not engine.busy)
    return Milliseconds(statistics.median(times[1:]), min(times[1:]), max(times[1:]))


def reply(model: Model) -> tuple[list[int], bytes]:
    """Some tokens, and the logits of a prompt. Both come from the same kernels however the model is split."""
    (completion,) = model.generate([[1000]], 24, 1.0, seed=0, ignore_eos=True)
    return completion.token_ids, model.logits(list(range(1000, 1300)))[-1].tobytes()


def measure(bundle: Path) -> None:
    tokens = 4 if "70b" in bundle.name else 40
    for count in (1, 2, 4):
        options = {"prefix_cache": False, "random_weights": 0, "devices": ["cuda:0"] * count}
        with tank_runtime.load(bundle, PAGES, **options) as model:
            name, replied, step = (
                f"{bundle.name} in {count}",
                reply(model),
                token_time(model, 1, tokens=tokens),
            )
            if count == 1:
                wanted, whole = replied, step.median
            if replied != wanted:
                sys.exit(f"{name} gives other results than the whole model.")
            cost, goal = step.median / whole - 1, f" (goal {MOST_COST:.0%})" * (count == 2)
            hop = 1e3 * (step.median - whole) / count
            print(f"{name}, batch 1: {step}; {cost:.1%} more{goal}, {hop:.0f} µs a hop", flush=True)
            rate = 1e3 * STREAMS * count / token_time(model, STREAMS * count, 32, tokens // 4).median
            print(f"{name}, {STREAMS * count} streams: {rate:,.0f} tokens/s; estimate {count * rate:,.0f}")
            if bundle.name == "fp8":
                print(f"{name}, prefill of 8,192: {prefill_time(model, 8192)}", flush=True)
        del model
        gc.collect()


if __name__ == "__main__":
    for each in chosen_bundles(__doc__, BUILDS):
        measure(each)
