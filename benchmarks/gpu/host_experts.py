"""Checks and times sparse models whose experts are partly in host memory.

    python -m benchmarks.gpu.host_experts FOLDER [BUNDLE ...] [--build-only TARGET]

Weights are seeded. gpt-oss-120b gets 24 GiB of the GPU, and must give the logits that it gives with all of
it. Qwen3-235B exceeds the GPU, so four of its layers, in two stages and with experts in host memory, are held
to the eager model. `experts-on-cpu` times gpt-oss-120b's experts in tank's CPU kernels instead.

With LLAMA_CPP set to the folder of llama.cpp's programs and LLAMA_CPP_MODEL to a GGUF file of gpt-oss-120b,
it also times llama.cpp with `--n-cpu-moe` for as many layers. That has other weights and does not sample.
"""

from __future__ import annotations

import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import tank_runtime
from benchmarks.common.gpu_bundles import chosen_bundles
from benchmarks.common.steps import repeated, start
from benchmarks.gpu.stages import token_time
from benchmarks.quality import agreement
from tank_runtime.model import Model

SHAPES = Path(__file__).with_name("shapes")
BUILDS = {
    "gpt-oss-120b": ("gpt-oss-120b", {}),
    "qwen3-235b-cut": (str(SHAPES / "qwen3-235b-cut.toml"), {}),
    "qwen3-235b": ("qwen3-235b-a22b-q4_k", {}),
    "experts-on-cpu": (str(SHAPES / "gpt-oss-120b-experts.toml"), {"target": "cpu"}),
}
PROMPT, DECODE_GOAL, PREFILL_GOAL = 8192, 30, 3


def load(bundle: Path, **options: object) -> Model:
    gc.collect()
    before = time.perf_counter()
    model = tank_runtime.load(bundle, prefix_cache=False, random_weights=agreement.SEED, **options)
    print(f"{bundle.name}: loaded in {time.perf_counter() - before:.0f} s", flush=True)
    return model


def some_logits(model: Model) -> np.ndarray:
    """Of a step that streams the experts, and of two that read them in place."""
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=400).tolist()
    return np.concatenate([model.logits(tokens[:count])[-4:] for count in (400, 1, 12)])


def time_model(name: str, model: Model, batches: tuple[int, ...]) -> None:
    prefill = repeated(lambda: start(model, 1, PROMPT, 1), 2, 1)
    print(f"{name}, prefill of {PROMPT:,}: {prefill}; the context is {model.engine.context:,}", flush=True)
    for batch in batches:
        step = token_time(model, batch, 1024 // batch, max(1, 12 // batch))
        print(f"{name}, batch {batch}: {step}, {1e3 * batch / step.median:.1f} tokens/s", flush=True)


def time_llama_cpp(programs: Path, file: str, layers: int) -> None:
    sizes = ["-p", PROMPT, "-n", 64, "-b", PROMPT, "-ub", 4096, "-r", 3, "--n-cpu-moe", layers]
    command = [programs / "llama-bench", "-m", file, "-ngl", 999, *sizes, "-o", "json"]
    for run in json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout):
        print(f"llama.cpp, {'prefill' if run['n_prompt'] else 'batch 1'}: {run['avg_ts']:,.1f} tokens/s")


def measure_gpt_oss(bundle: Path) -> None:
    with load(bundle, check=False) as model:
        wanted = some_logits(model)
    with load(bundle, gpu_memory="24GiB") as model:
        if not np.array_equal(some_logits(model), wanted):
            sys.exit("With experts in host memory, the logits differ.")
        print(f"Goals: {DECODE_GOAL} tokens/s at batch 1, and the prefill in {PREFILL_GOAL} s")
        time_model(bundle.name, model, (1, 4, 16))
        layers = model._session.host_experts
    if "LLAMA_CPP" in os.environ:
        time_llama_cpp(Path(os.environ["LLAMA_CPP"]), os.environ["LLAMA_CPP_MODEL"], layers)
    else:
        print("llama.cpp was not timed, as LLAMA_CPP is not set.")


def measure(bundle: Path) -> None:
    if bundle.name == "gpt-oss-120b":
        measure_gpt_oss(bundle)
    elif bundle.name == "qwen3-235b":
        time_model(bundle.name, load(bundle), (1,))
    elif bundle.name == "qwen3-235b-cut":
        model = load(bundle, devices=["cuda:0", "cuda:0"], layer_split=[3, 1], host_experts=1)
        eager, tensors = agreement.eager_model(bundle, model.manifest, BUILDS[bundle.name][0])
        if not agreement.check(model, eager, tensors, 600).passed:
            sys.exit(f"{bundle} does not agree with the eager model.")
    else:
        model = load(bundle)
        step, layers = token_time(model, 1, 8, 12), model.manifest.model.layers
        print(f"The experts of a layer on the CPU: {step.median / layers:.2f} ms; {layers} layers {step}")


if __name__ == "__main__":
    for each in chosen_bundles(__doc__, BUILDS):
        measure(each)
