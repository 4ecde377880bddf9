"""Times a model through `--model-impl transformers` beside tank's own family for it. The goal is 75%.

    python -m benchmarks.any_model.speed FOLDER [PAIR ...] [--build-only TARGET]

`smollm2` has real weights, and is for a CPU. The others are published shapes in fp8 with seeded weights, for
a GPU. Tracing Llama finds only tank's own ops. In Qwen3 the norms of the heads stay plain torch, which IREE
compiles. FOLDER holds the bundles. Those that are missing are built, which needs the compiler.
"""

import argparse
import dataclasses
import gc
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import tank_runtime
from benchmarks.common.steps import prefill_time, step_time
from benchmarks.quality import agreement

SMOLLM2, GOAL = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.75
_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 8192}
#: For each preset, the same shape as transformers' config.json has it.
CONFIGS = {
    "llama-3.1-8b": _8B
    | {"model_type": "llama", "vocab_size": 128256, "intermediate_size": 14336, "num_hidden_layers": 32}
    | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"rope_parameters": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen3-8b": _8B
    | {"model_type": "qwen3", "vocab_size": 151936, "intermediate_size": 12288, "num_hidden_layers": 36}
    | {"max_position_embeddings": 40960, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
}


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k} = {as_toml(v)}" for k, v in value.items() if v is not None) + "}"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, tuple | list) else json.dumps(value)


def write_traced_preset(name, path):
    """Traces transformers' model from its config alone, and saves the result as a preset."""
    from sharktank_like.sources.huggingface import read_settings
    from sharktank_like.sources.source import Code, Source

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[name]))
        *_, config = read_settings(Source(Path(folder), code=Code("transformers")))
    path.write_text(f'model = {as_toml(dataclasses.asdict(config))}\nweights = {{dtype = "bf16"}}\n')


def build(name, folder, target):
    from tank_export.building.api import build_quickly

    folder.mkdir(parents=True, exist_ok=True)
    if name == "smollm2":
        for impl in ("tank", "transformers"):
            build_quickly(SMOLLM2, folder / impl, target=target, model_impl=impl)
        return
    write_traced_preset(name, folder / "traced.toml")
    for impl, preset in (("tank", name), ("transformers", folder / "traced.toml")):
        build_quickly(preset, folder / impl, target=target, quant="fp8")


def check(name, folder, model, own_logits):
    """Real weights are compared with the family's bundle, and seeded ones with the eager model."""
    tokens = agreement.prompt(model, 200)
    if name == "smollm2":
        wanted, tolerance = own_logits, 1e-3
    else:
        eager, _ = agreement.eager_model(folder, model.manifest, str(folder / "traced.toml"))
        wanted, tolerance = agreement.eager_logits(eager, tokens), agreement.TOLERANCES["fp8"]
    pages, cache, last = np.arange(1, 9)[None], model.new_cache(9), np.array([199])
    errors = [
        agreement.error(model.prefill(tokens[None, :199], last, pages, cache)[0], wanted[:199]),
        agreement.error(model.decode(tokens[None, 199:], last + 1, last, pages, cache)[0], wanted[199:]),
    ]
    print(f"{name}: errors of {errors[0]:.2g} in prefill and {errors[1]:.2g} in decode", flush=True)
    if not max(errors) <= tolerance:
        sys.exit(f"That is more than {tolerance}.")


def measure(name, folder):
    """Returns whether each figure meets the goal."""
    real, figures, own_logits = name == "smollm2", {}, None
    for impl in ("tank", "transformers"):
        seed = None if real else agreement.SEED
        model = tank_runtime.load(
            folder / impl, 100 if real else 800, prefix_cache=False, random_weights=seed
        )
        if impl == "transformers":
            check(name, folder, model, own_logits)
        elif real:
            own_logits = model.logits(agreement.prompt(model, 200))
        length = 256 if real else 2048
        figures[impl] = {
            f"decode, batch {batch}": step_time(model, batch) for batch in (1, 16)[: 1 if real else 2]
        }
        figures[impl][f"prefill of {length}"] = prefill_time(model, length)
        del model
        gc.collect()
        torch.cuda.empty_cache()
    shares = []
    for work, own in figures["tank"].items():
        shares.append(own.median / (traced := figures["transformers"][work]).median)
        print(f"{name}, {work}: family {own}, transformers {traced}, {shares[-1]:.0%}", flush=True)
    return min(shares) >= GOAL


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "pairs", nargs="*", metavar="PAIR", help=f"of smollm2 (the default), {', '.join(CONFIGS)}"
    )
    parser.add_argument("--build-only", metavar="TARGET", help="build for another machine, and time nothing")
    args, met = parser.parse_args(), []
    for name in args.pairs or ["smollm2"]:
        if not (args.folder / name / "transformers").exists():
            build(name, args.folder / name, args.build_only)
        met.append(args.build_only or measure(name, args.folder / name))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
