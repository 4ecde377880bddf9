"""Times two stages of one core each against one core, and against the whole model on two.

    python -m benchmarks.cpu.stages FOLDER

FOLDER keeps the bundle between runs. All three must give the same tokens, and their rounds are interleaved.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import tank_runtime
from benchmarks.common.steps import start
from tank_runtime.model import Model

MODEL, STREAMS, TOKENS, PROMPT, GOAL = "HuggingFaceTB/SmolLM2-135M-Instruct", (32, 64, 128), 6, 1024, 1.7
WAYS = {
    "one core": {"threads": 1},
    "two stages": {"threads": 2, "devices": ["cpu", "cpu"]},
    "whole on two cores": {"threads": 2},
}


def decode_rate(streams: int, model: Model) -> float:
    engine, generations = model.engine, start(model, streams, 2, None)
    # The first steps of a size record their commands, and end with a batch in each stage.
    for _ in range(4):
        engine.step()
    before, began = engine.generated_tokens, time.perf_counter()
    engine.run_until(lambda: engine.generated_tokens >= before + streams * TOKENS or not engine.busy)
    rate = (engine.generated_tokens - before) / (time.perf_counter() - began)
    engine.abort(*generations)
    engine.run_until(lambda: not engine.busy)
    # A batch of those may still be in the stages.
    start(model, 1, 1, 1)
    return rate


def prefill_rate(model: Model) -> float:
    began = time.perf_counter()
    start(model, 1, PROMPT, 1)
    return PROMPT / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quant", default="fp8", help="for a FOLDER that does not exist yet")
    args = parser.parse_args()
    if not args.folder.exists():
        import tank_export

        tank_export.build(MODEL, args.folder, target="cpu", quant=args.quant, head_quant=args.quant)
    models = {
        name: tank_runtime.load(args.folder, 300, prefix_cache=False, **way) for name, way in WAYS.items()
    }
    prompts = np.random.default_rng(0).integers(1000, size=(4, 6)).tolist()
    wanted, *others = (model.generate(prompts, 6, ignore_eos=True) for model in models.values())
    if any(other != wanted for other in others):
        sys.exit("The tokens differ.")
    works = {f"{streams} streams": functools.partial(decode_rate, streams) for streams in STREAMS}
    for work, rate in (works | {f"one prompt of {PROMPT:,}": prefill_rate}).items():
        rounds = [{name: rate(model) for name, model in models.items()} for _ in range(args.rounds)]
        for name in WAYS:
            ratios = sorted(each[name] / each["one core"] for each in rounds)
            goal = f"; goal {GOAL}" * (name == "two stages" and work in works)
            print(
                f"{work}, {name}: {statistics.median(each[name] for each in rounds):,.0f} tokens/s, "
                f"{statistics.median(ratios):.2f} times one core ({ratios[0]:.2f} to {ratios[-1]:.2f}){goal}"
            )


if __name__ == "__main__":
    main()
