"""Checks and times the Qwen3.5, Gemma 4 and GLM shapes on this GPU, and transformers' prefill of each.

    python -m benchmarks.gpu.families FOLDER [BUNDLE ...] [--build-only TARGET]

FOLDER holds the bundles. Those that are missing are built, which needs the compiler; the rest of this does
not. Weights are seeded. transformers gets random ones of its own, and computes the last token's logits alone.
"""

from __future__ import annotations

import gc
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
import triton.testing

import tank_runtime
from benchmarks.common.gpu_bundles import chosen_bundles, timed
from benchmarks.quality import agreement

#: For transformers: what differs from its defaults.
PRESETS = {
    "qwen3.5-4b": {"model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216},
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_key_value_heads": 1,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    "glm-4.7-flash": {"model_type": "glm4_moe_lite"},
}
#: The GLM shape is too large to hold in bf16 beside its eager model. In fp8, rounding the rows sends so many
#: tokens to other experts that a planted fault hides in the noise.
OPTIONS = {"glm-4.7-flash": {"quant": "int4"}}


def check(model: tank_runtime.Model, bundle: Path, preset: str) -> None:
    """A recurrent state moves on with each token, so every case starts with a prefill of its own."""
    eager, _ = agreement.eager_model(bundle, model.manifest, preset)
    report, tokens = agreement.Report(agreement.TOLERANCES["other"]), agreement.prompt(model, 1060)
    blocks = -(-len(tokens) // model.page_size)
    want, cache = agreement.eager_logits(eager, tokens), model.new_cache(4 * blocks + 1)
    if eager.config.routers:
        report.tolerance = agreement.sparse_tolerance(eager, tokens, want)
    print(f"{bundle.name}: tolerance {report.tolerance:.3f}")
    for lengths in ([1050], [1022], [1, 9, 100, 300]):
        ends, table = np.array(lengths), np.arange(4 * blocks, 0, -1).reshape(4, -1)[: len(lengths)]
        have = model.prefill(np.tile(tokens[: ends.max()], (len(ends), 1)), ends, table, cache)
        report.add(f"prefill, {lengths}", agreement.error(have[-1, ::7], want[: ends.max() : 7]))
        steps = [ends + step for step in range(agreement.DECODED)]
        have = np.stack([model.decode(tokens[at, None], at + 1, at, table, cache)[:, 0] for at in steps])
        report.add("then decode", agreement.error(have, want[np.stack(steps)]))
    at = ends + agreement.DECODED
    model.prefill(np.tile(tokens[: -at.max() - 1 : -1], (len(at), 1)), at, table, cache)
    have = model.decode(tokens[at, None], at + 1, at, table, cache)[:, 0]
    report.add("after other prompts", agreement.error(have, want[at]), fault=True)
    if not report.passed:
        sys.exit(f"{bundle} does not agree with the eager model.")


@torch.no_grad()
def transformers_prefill(preset: str) -> str:
    config = transformers.AutoConfig.for_model(**PRESETS[preset], tie_word_embeddings=preset not in OPTIONS)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(config.vocab_size, (1, 2048))
    time = triton.testing.do_bench(lambda: model(tokens, logits_to_keep=1), 500, 1500, return_mode="median")
    return f"{time:.1f} ms for {model.num_parameters():,} parameters"


def measure(bundle: Path) -> None:
    pages = 200 if "qwen" in bundle.name else 1000
    model = tank_runtime.load(bundle, pages, prefix_cache=False, random_weights=agreement.SEED)
    if model.manifest.model.chosen_share == 1:
        check(model, bundle, bundle.name)
    elif not agreement.check(model, *agreement.eager_model(bundle, model.manifest, bundle.name), 1060).passed:
        sys.exit(f"{bundle} does not agree with the eager model.")
    timed(model, bundle.name)
    model.close()
    gc.collect()
    print(f"transformers, prefill: {transformers_prefill(bundle.name)}", flush=True)


def main() -> None:
    for bundle in chosen_bundles(__doc__, {name: (name, OPTIONS.get(name, {})) for name in PRESETS}):
        measure(bundle)


if __name__ == "__main__":
    main()
