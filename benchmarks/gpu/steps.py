"""Checks and times published shapes on this GPU: steps of a few streams, and short and long prompts.

    python -m benchmarks.gpu.steps FOLDER [BUNDLE ...] [--build-only TARGET]

FOLDER holds the bundles. Those that are missing are built, which needs the compiler; the rest of this does
not. Weights are seeded, and each bundle is checked against the eager model before it is timed. The exception
is gpt-oss-120b, which does not fit a GPU twice: it only checks itself, and gpt-oss-20b has the same kernels.

The prompts of `fp8` are also timed in plain torch with cuDNN's attention. With LLAMA_CPP set to the folder of
llama.cpp's programs and LLAMA_CPP_MODEL to a Q4_K_M file of Llama 3.1 8B, it times the steps of `q4_k_m` too.
"""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tank_runtime
from benchmarks.common.baselines import PlainTorch
from benchmarks.common.gpu_bundles import chosen_bundles
from benchmarks.common.steps import CONTEXT, STEPS, Milliseconds, prefill_time, repeated, step_time
from benchmarks.quality import agreement
from sharktank_like.model.transformer import Transformer
from tank_runtime.model import Model

#: Each size with its goal on an H100 in ms, where it has one.
Goals = dict[int, float | None]


class Shape(NamedTuple):
    preset: str
    options: dict
    batches: Goals
    prompts: Goals


LLAMA, PROMPTS = "llama-3.1-8b", {2048: 28, 8192: 132, 32768: 860}
SHAPES = {
    "bf16": Shape(LLAMA, {}, {1: None, 2: None, 4: None, 16: None}, {2048: None}),
    "fp8": Shape(LLAMA, {"quant": "fp8"}, {1: None, 2: 3.5, 4: None, 8: None, 16: None}, PROMPTS),
    "fp8-kv": Shape(LLAMA, {"quant": "fp8", "kv_dtype": "fp8"}, {1: None, 2: 3.5, 16: None}, PROMPTS),
    "fp8-block": Shape(LLAMA, {"quant": "fp8-block"}, {1: None, 2: 3.8, 4: None, 16: None}, {2048: 34}),
    "fp6": Shape(LLAMA, {"quant": "fp6"}, {1: None, 2: None, 4: None, 16: None}, {2048: None}),
    "int4": Shape(
        LLAMA,
        {"quant": "int4", "group_size": 128, "head_quant": "fp8"},
        {1: None, 2: 2.5, 4: 2.6, 16: 3.4, 64: None},
        {2048: None},
    ),
    "q4_k_m": Shape(f"{LLAMA}-q4_k_m", {}, {1: 2.4, 2: 3.0, 4: 3.2, 8: None, 16: 4.2, 64: 8.5}, {2048: None}),
    "qwen3-30b-a3b": Shape("qwen3-30b-a3b-q4_k", {}, {1: None, 2: None, 4: None, 16: 7.5}, {2048: 50}),
    "gpt-oss-20b": Shape("gpt-oss-20b", {}, {1: None, 2: None, 4: None, 16: None, 64: None}, {2048: None}),
    "gpt-oss-120b": Shape("gpt-oss-120b", {}, {1: None, 4: None, 8: None, 16: 13}, {2048: 75}),
}
PAGES = 2400
#: These lie on both sides of each change of kernel.
NEIGHBOURS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256)


def report(label: str, figure: Milliseconds, goal: float | None = None) -> None:
    verdict = f"; goal {goal}: {'met' if figure.median <= goal else 'missed'}" if goal else ""
    print(f"{label}: {figure}{verdict}", flush=True)


def time_cudnn(eager: Transformer) -> None:
    plain = PlainTorch(eager)
    tokens = torch.randint(eager.config.vocab_size, (1, max(PROMPTS)), device="cuda")
    wanted = agreement.eager_logits(eager, tokens[0, :2048].cpu().numpy())[-1]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        logits = plain.forward(tokens[:, :2048], plain.new_cache(1, 2048), 0).float().cpu().numpy()
        if (error := agreement.error(logits, wanted)) > agreement.TOLERANCES["fp8"]:
            sys.exit(f"Plain torch is off by {error:.3f}.")
        for length in PROMPTS:
            report(
                f"plain torch with cuDNN, prefill of {length:,}",
                repeated(plain.step(tokens[:, :length], 0), 3, 1),
            )


def time_llama_cpp(programs: Path, file: str, batches: list[int]) -> None:
    """It has other weights, and does not sample, which favours it."""
    sizes = [
        "-npp",
        CONTEXT,
        "-ntg",
        STEPS,
        "-npl",
        ",".join(map(str, batches)),
        "-c",
        2 * CONTEXT * max(batches),
    ]
    command = [programs / "llama-batched-bench", "-m", file, "-ngl", 999, *sizes, "--output-format", "jsonl"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    runs = [json.loads(line) for line in (done.stdout + done.stderr).splitlines() if line.startswith("{")]
    for run in runs:
        print(f"llama.cpp, batch {run['pl']}: {1e3 * run['t_tg'] / run['tg']:.2f} ms", flush=True)
    if len(runs) < len(batches):
        sys.exit(f"llama.cpp reported {len(runs)} of {len(batches)} batches.")


def compare_neighbours(name: str, model: Model) -> None:
    """No step should be slower than one with more rows. A short context leaves the products to decide."""
    steps = {batch: step_time(model, batch, context=8, steps=20).median for batch in NEIGHBOURS}
    print(f"{name}, context 8:", ", ".join(f"{batch}: {took:.2f}" for batch, took in steps.items()))
    excess, fewer, more = max((steps[a] / steps[b] - 1, a, b) for a, b in itertools.combinations(steps, 2))
    print(f"{name}: batch {fewer} against batch {more} is the worst pair, at {excess:+.1%}", flush=True)


def time_shape(name: str, model: Model) -> None:
    shape = SHAPES[name]
    for batch, goal in shape.batches.items():
        report(f"{name}, batch {batch}", step_time(model, batch), goal)
    compare_neighbours(name, model)
    for length, goal in shape.prompts.items():
        report(f"{name}, prefill of {length:,}", prefill_time(model, length), goal)


def measure(bundle: Path) -> None:
    name = bundle.name
    model = tank_runtime.load(bundle, PAGES, max_batch=256, prefix_cache=False, random_weights=agreement.SEED)
    if name != "gpt-oss-120b":
        eager, tensors = agreement.eager_model(bundle, model.manifest, SHAPES[name].preset)
        if not agreement.check(model, eager, tensors).passed:
            sys.exit(f"{bundle} does not agree with the eager model.")
    time_shape(name, model)
    if name == "fp8":
        time_cudnn(eager)
    if name == "q4_k_m" and "LLAMA_CPP" in os.environ:
        time_llama_cpp(
            Path(os.environ["LLAMA_CPP"]), os.environ["LLAMA_CPP_MODEL"], list(SHAPES[name].batches)
        )


def main() -> None:
    for bundle in chosen_bundles(
        __doc__, {name: (each.preset, each.options) for name, each in SHAPES.items()}
    ):
        measure(bundle)


if __name__ == "__main__":
    main()
