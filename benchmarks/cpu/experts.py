"""Checks a real mixture of experts against transformers, and times it beside llama.cpp on one Q8_0 file.

    pip install llama-cpp-python    # compiles llama.cpp for this CPU
    python -m benchmarks.cpu.experts FOLDER

FOLDER keeps the files and the bundles between runs. KL is measured as in quality/schemes.py, and speed as in
low_bit.py. The prompt is real text, so that the routers spread it as they would in use.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np

import tank_export
from benchmarks.common.cpu_runners import LlamaCpp, Tank, rates
from benchmarks.quality.schemes import reference_logits, texts
from tank_runtime.machine.hardware import cpu_count
from tank_runtime.verify.quality import measure_quality
from tank_runtime.verify.speed import weight_bytes_per_step

MODEL, GOAL = "ibm-granite/granite-3.1-1b-a400m-instruct", 1.15
#: Build options, and the most KL. Q8_0 may have twice what llama.cpp gets from the same file.
BUILDS = {"bf16": ({}, 0.002), "fp8": ({"quant": "fp8"}, 0.05), "Q8_0": ({}, None)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if not (file := args.folder / "Q8_0.gguf").exists():
        tank_export.convert(MODEL, file, gguf_type="q8_0")
    for name, (options, _) in BUILDS.items():
        if not (args.folder / name).exists():
            source = file if name == "Q8_0" else MODEL
            tank_export.build(source, args.folder / name, target="cpu", max_seq_len=2048, **options)
    windows = texts(MODEL)[0]
    expected, llama = reference_logits(MODEL, windows), LlamaCpp(file, args.threads, 1, 1024)

    def divergence(logits) -> float:
        return measure_quality(logits, lambda w: expected[tuple(w)], windows, lambda _: None)["kl_divergence"]

    theirs = divergence(llama.logits)
    print(f"llama.cpp, Q8_0: KL {theirs:.4f}; it has {llama.features()}")
    for name, (_, limit) in BUILDS.items():
        tank, limit = Tank(args.folder / name, args.threads), limit or 2 * theirs
        prompt = tank.model.tokenizer.encode_chat(
            [{"role": "user", "content": "What is the capital of France?"}]
        )
        found, reply = divergence(tank.model.logits), tank.model.generate([prompt], 12)[0].text
        print(f"{name}: KL {found:.5f} (limit {limit:.3f}), and it says {reply!r}", flush=True)
        if found > limit:
            sys.exit("It does not compute the model.")
    for name, work, rounds in (
        ("decode", (1, 16, 24), 3 * args.rounds),
        ("prefill", (1, 512, 0), args.rounds),
    ):
        found = rates({"tank": tank, "llama.cpp": llama}, work, rounds, windows[0])
        (ours, others), ratio = map(np.median, found.values()), np.median(np.divide(*found.values()))
        name += f" at {ours * weight_bytes_per_step(tank.model.manifest) / 1e9:.1f} GB/s" * (name == "decode")
        print(f"{name}: {ours:.1f} tokens/s, llama.cpp {others:.1f}, ratio {ratio:.2f} (goal {GOAL})")


if __name__ == "__main__":
    main()
