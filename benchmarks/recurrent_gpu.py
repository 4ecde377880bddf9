"""Checks and times the Qwen3.5-4B shape on this GPU, and times transformers' prefill of the same shape.

    python benchmarks/recurrent_gpu.py FOLDER [--build-only TARGET]

FOLDER holds the bundle. If it is missing it is built, which needs the compiler; the rest of this does not.
Weights are seeded. transformers gets random ones of its own, and computes the last token's logits alone.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import agreement
import numpy as np
import torch
import transformers
import triton.testing

import tank_runtime
from sharktank_like.config import ModelConfig
from tank_runtime.verify.speed import Workload, measure_speed

PRESET, PAGES = "qwen3.5-4b", 200
WORK = {"batch 1": Workload(1, 1024, 128), "batch 64": Workload(64, 256, 32), "prefill": Workload(1, 2048, 1)}


def check(model: tank_runtime.Model, bundle: Path) -> ModelConfig:
    """A state moves on with each token, so every case starts with a prefill of its own."""
    eager, _ = agreement.eager_model(bundle, model.manifest, PRESET)
    size, report = model.page_size, agreement.Report(agreement.TOLERANCES["other"])
    tokens = agreement.prompt(model, size + 40)
    want, cache = agreement.eager_logits(eager, tokens), model.new_cache(9)
    for lengths in ([size + 30], [size - 2], [1, 9, 100, size]):
        ends, table = np.array(lengths), np.arange(8, 0, -1).reshape(4, 2)[: len(lengths)]
        have = model.prefill(np.tile(tokens[: ends.max()], (len(ends), 1)), ends, table, cache)
        report.add(f"prefill, {lengths}", agreement.error(have[-1], want[: ends.max()]))
        steps = [ends + step for step in range(agreement.DECODED)]
        have = np.stack([model.decode(tokens[at, None], at + 1, at, table, cache)[:, 0] for at in steps])
        report.add("then decode", agreement.error(have, want[np.stack(steps)]))
    again = model.decode(tokens[ends + 1, None], ends + 2, ends + 1, table, cache)[:, 0]
    report.add("a position computed twice", agreement.error(again, want[ends + 1]), fault=True)
    if not report.passed:
        sys.exit(f"{bundle} does not agree with the eager model.")
    return eager.config


@torch.no_grad()
def transformers_prefill(config: ModelConfig) -> float:
    """Milliseconds. The sizes of the delta nets are its defaults."""
    sizes = {"hidden_size": config.hidden_size, "intermediate_size": config.intermediate_size}
    theirs = transformers.Qwen3_5TextConfig(
        **sizes, num_hidden_layers=config.layers, tie_word_embeddings=True
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(theirs, dtype=torch.bfloat16).eval()
        tokens = torch.randint(config.vocab_size, (1, 2048))
    if model.num_parameters() != config.parameter_counts()[0]:
        sys.exit("transformers has built another shape.")
    return triton.testing.do_bench(lambda: model(tokens, logits_to_keep=1), 500, 2000, return_mode="median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--build-only", metavar="TARGET", help="build for another machine, and time nothing")
    args = parser.parse_args()
    if not (bundle := args.folder / PRESET).exists():
        import tank_export

        tank_export.build(PRESET, bundle, target=args.build_only)
    if args.build_only:
        return
    model = tank_runtime.load(bundle, PAGES, prefix_cache=False, random_weights=agreement.SEED)
    config = check(model, bundle)
    for name, work in WORK.items():
        figures = measure_speed(model, work, 3, 0, lambda: None)
        rate = figures["prefill_tokens_per_s" if name == "prefill" else "decode_tokens_per_s"]
        more = f"{2048e3 / rate:.1f} ms" if name == "prefill" else f"{figures['decode_gb_per_s']:,.0f} GB/s"
        print(f"{name}: {rate:,.0f} tokens/s, {more}", flush=True)
    print(f"transformers, prefill: {transformers_prefill(config):.1f} ms")


if __name__ == "__main__":
    main()
