"""What a LoRA adapter costs: requests that use none may lose at most 3% of their decode speed.

    python -m benchmarks.serving.lora BUNDLE [--random-weights]

Needs only the runtime. The bundle is loaded twice, with and without a seeded adapter on every linear of
every block, and the three cases take turns. Exits 1 if a check or the target fails.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import tank_runtime
from tank_runtime.bundle import sizing
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.bundle.manifest import LanguageModel
from tank_runtime.engine import Request
from tank_runtime.verify.speed import Workload

LARGEST_LOSS = 0.03
MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def write_adapter(folder: Path, config: LanguageModel, rank: int) -> None:
    """Each linear's output moves by about a tenth of the size of its input."""
    random, tensors = np.random.default_rng(0), {}
    for layer in config.cached_layers:
        for name, module in MODULES.items():
            site, key = config.lora_sites[f"blk.{layer}.{name}"], f"base_model.model.model.layers.{layer}"
            a = random.standard_normal((rank, site.inputs), np.float32) / site.inputs**0.5
            b = random.standard_normal((site.outputs, rank), np.float32) * (0.1 / rank**0.5)
            tensors |= {f"{key}.{module}.lora_A.weight": a, f"{key}.{module}.lora_B.weight": b}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))


def speeds(model: tank_runtime.Model, slot: int, prompts: list[list[int]], steps: int) -> tuple[float, float]:
    """Prefill and decode tokens a second."""
    engine = model.engine
    running = [engine.prepare(Request(prompt, None, ignore_eos=True, adapter=slot)) for prompt in prompts]
    start = time.perf_counter()
    engine.add(*running)
    engine.run_until(lambda: all(each.logprobs or each.error for each in running))
    middle, before = time.perf_counter(), sum(len(each.tokens) for each in running)
    for _ in range(steps):
        engine.step()
    end, after = time.perf_counter(), sum(len(each.tokens) for each in running)
    engine.abort(*running)
    engine.step()
    for each in running:
        if each.error:
            raise each.error
    return sum(map(len, prompts)) / (middle - start), (after - before) / (end - middle)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("--random-weights", action="store_true")
    for name, default in {
        "rank": 8,
        "batch": 1,
        "prompt-tokens": 128,
        "decode-tokens": 64,
        "repeats": 7,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    manifest = read_manifest(args.bundle)
    config, work = manifest.model, Workload(args.batch, args.prompt_tokens, args.decode_tokens)
    options = {
        "kv_pages": work.pages(config, sizing.step_tokens(manifest)),
        "max_batch": args.batch,
        "prefix_cache": False,
        "random_weights": 0 if args.random_weights else None,
    }
    plain = tank_runtime.load(args.bundle, **options)
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder), config, args.rank)
        adapted = tank_runtime.load(args.bundle, adapters={"seeded": folder}, **options)

    prompts = (
        np.random.default_rng(1).integers(config.vocab_size, size=(args.batch, args.prompt_tokens)).tolist()
    )
    base = plain.logits(prompts[0])
    unused, used = (
        float(np.linalg.norm(adapted.logits(prompts[0], name) - base) / np.linalg.norm(base))
        for name in (None, "seeded")
    )
    print(f"the logits move by {unused:.2g} with the adapter unused, and by {used:.2g} with it in use")
    if not (unused < 1e-6 and 1e-2 < used < np.inf):
        print("FAILED: only the adapter in use may change the logits, and it must")
        return 1

    cases = {"none loaded": (plain, -1), "loaded, unused": (adapted, -1), f"rank {args.rank}": (adapted, 0)}
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for turn in range(1 + args.repeats):
        for name in list(cases)[:: 1 if turn % 2 else -1]:
            rounds[name].append(speeds(*cases[name], prompts, args.decode_tokens))
    medians = {
        name: [*map(statistics.median, zip(*timed[1:], strict=True))] for name, timed in rounds.items()
    }
    for name, (prefill, decode) in medians.items():
        print(f"{name:15} prefill {prefill:10,.1f} tokens/s   decode {decode:8,.1f} tokens/s")
    loss = 1 - medians["loaded, unused"][1] / medians["none loaded"][1]
    print(f"requests with no adapter lose {loss:.1%} (target: at most {LARGEST_LOSS:.0%})")
    return int(loss > LARGEST_LOSS)


if __name__ == "__main__":
    sys.exit(main())
