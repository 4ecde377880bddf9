"""Checks and times the Llama-3.1-8B shape on this GPU, beside two baselines.

    python -m benchmarks.gpu.dense FOLDER [--json results.json]

FOLDER holds the bundles `fp8`, `fp8-kv` and `fp6`. Those that are missing are built, which needs the
compiler; the rest of this does not. Weights are seeded. Every token reaches Python, prompts are distinct and
the prefix cache is off.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import iree.runtime as rt
import numpy as np
import torch

import tank_runtime
from benchmarks.common.baselines import PlainTorch, Transformers
from benchmarks.quality import agreement
from sharktank_like.model.transformer import Transformer
from tank_runtime.bundle.folder import file_sum, read_manifest, write_manifest
from tank_runtime.device.seeded import seeded_weights
from tank_runtime.machine.cuda import Cuda
from tank_runtime.model import Model
from tank_runtime.verify.speed import Workload, measure_speed

PRESET, PAGES = "llama-3.1-8b", 2600
BUILDS = {"fp8": {"quant": "fp8"}, "fp8-kv": {"quant": "fp8", "kv_dtype": "fp8"}, "fp6": {"quant": "fp6"}}
#: For each case: its bundle, its workload, and the tokens/s that it must reach.
CASES = {
    "decode, batch 1, context 1,024": ("fp8", Workload(1, 1024, 128), 270),
    "decode, batch 1, context 32,768": ("fp8-kv", Workload(1, 32768, 64), 200),
    "decode, batch 64, context 1,024": ("fp8-kv", Workload(64, 1024, 64), 9000),
    "prefill, 2,048 tokens": ("fp8", Workload(1, 2048, 1), 2048 / 0.035),
    "decode, batch 1, fp6": ("fp6", Workload(1, 1024, 128), None),
}


def seconds(step: Callable[[], object], repeats: int, warm: int = 3) -> float:
    times = []
    for _ in range(warm + repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm:])


def limits() -> tuple[float, float]:
    """Bytes a second of a large copy, read and written, and operations a second of a large fp8 product."""
    block, one = torch.randn(2**29, device="cuda"), torch.ones((), device="cuda")
    other, codes = torch.empty_like(block), block[: 8192 * 8192].view(8192, -1).to(torch.float8_e4m3fn)

    def timed(work: Callable[[], object]) -> float:
        return seconds(lambda: ([work() for _ in range(10)], torch.cuda.synchronize()), 3) / 10

    product = timed(
        lambda: torch._scaled_mm(codes, codes.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    )
    return 2 * block.nbytes / timed(lambda: other.copy_(block)), 2 * 8192**3 / product


def sampling_share(model: Model) -> float:
    prompt = np.random.default_rng(0).integers(model.vocab_size, size=1024).tolist()

    def decoding(**settings: float) -> float:
        def run(tokens: int) -> float:
            return seconds(lambda: model.generate([prompt], tokens, ignore_eos=True, **settings), 3, warm=1)

        return run(129) - run(1)

    return decoding() / decoding(temperature=0.8, top_k=200, top_p=0.95)


def time_baselines(eager: Transformer, results: dict, with_transformers: bool) -> None:
    tokens = torch.randint(eager.config.vocab_size, (64, 2048), device="cuda")
    want = agreement.eager_logits(eager, tokens[0].cpu().numpy())

    def check(name: str, logits: torch.Tensor, position: int) -> None:
        if (error := agreement.error(logits.float().cpu().numpy(), want[position])) > agreement.TOLERANCES[
            "fp8"
        ]:
            sys.exit(f"The baseline {name} is off by {error:.3f}.")

    plain = PlainTorch(eager)
    cache = plain.new_cache(1, 2048)
    check("plain torch", plain.forward(tokens[:1], cache, 0), -1)
    check("plain torch", plain.forward(tokens[:1, 1024:1025], cache, 1024), 1024)
    for case, (build, work, _) in CASES.items():
        if build != "fp6":
            given, start = (
                (tokens[:1], 0)
                if "prefill" in case
                else (tokens[: work.batch, :1].clone(), work.prompt_tokens)
            )
            results[case]["plain torch"] = given.numel() / seconds(plain.step(given, start), 20)
    if with_transformers:
        theirs = Transformers(eager)
        check("transformers", theirs.logits(tokens[:1]), -1)
        results["prefill, 2,048 tokens"]["transformers"] = 2048 / seconds(theirs.prefill_step(tokens[:1]), 5)
        step = theirs.decode_step(tokens[:1, :1024], 64)
        results["decode, batch 1, context 1,024"]["transformers"] = 1 / seconds(step, 50, warm=5)


def first_token_seconds(source: Path, folder: Path) -> float:
    """From the start of a new process, with real files and their checksums."""
    folder.mkdir(exist_ok=True)
    manifest, index = read_manifest(source), rt.ParameterIndex()
    for name, raw in seeded_weights(manifest.parameters, agreement.SEED).items():
        index.add_buffer(name, raw)
    index.create_archive_file(str(folder / "params.irpa"))
    (folder / "model.vmfb").write_bytes((source / "model.vmfb").read_bytes())
    files = {name: file_sum(folder / name) for name in ("params.irpa", "model.vmfb")}
    write_manifest(folder, dataclasses.replace(manifest, files=files))
    script = (
        "import sys, tank_runtime; print(tank_runtime.load(sys.argv[1]).generate([[1, 2, 3]], 1), flush=True)"
    )
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", script, folder], stdout=subprocess.PIPE) as child:
        line, elapsed = child.stdout.readline(), time.perf_counter() - start
    (folder / "params.irpa").unlink()
    return elapsed if b"token_ids" in line else float("nan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json", type=Path)
    parser.add_argument(
        "--no-transformers", action="store_true", help="skip the baseline that is slow to compile"
    )
    args = parser.parse_args()
    for name, options in BUILDS.items():
        if not (args.folder / name).exists():
            import tank_export

            tank_export.build(PRESET, args.folder / name, **options)
    (bandwidth, operations), results, others = limits(), {case: {} for case in CASES}, {}
    others |= {"copy GB/s": bandwidth / 1e9, "fp8 TFLOP/s": operations / 1e12}
    for name in reversed(BUILDS):
        gc.collect()
        torch.cuda.empty_cache()
        free = Cuda().free_bytes()
        model = tank_runtime.load(
            args.folder / name, PAGES, prefix_cache=False, random_weights=agreement.SEED
        )
        model.generate([[1] * 2048] + [[2]] * 63, 2)
        held = (
            sum(p.nbytes for p in model.manifest.parameters.values())
            + PAGES * model.manifest.model.page_bytes
        )
        others[f"{name}: GB beyond weights and pool"] = (free - Cuda().free_bytes() - held) / 1e9
        eager, tensors = agreement.eager_model(args.folder / name, model.manifest, PRESET)
        print(f"\n{name}")
        if not agreement.check(model, eager, tensors).passed:
            sys.exit(f"The bundle {name} does not agree with the eager model.")
        for case, (_, work, goal) in ((case, spec) for case, spec in CASES.items() if spec[0] == name):
            figures = measure_speed(
                model, work, 1 if work.batch * work.prompt_tokens > 4096 else 3, 0, lambda: None
            )
            if "prefill" in case:
                rate = figures["prefill_tokens_per_s"]
                weights = sum(tensor.numel() for key, tensor in tensors.items() if key.endswith(":qs"))
                results[case] = {
                    "tank": rate,
                    "goal": goal,
                    "share of limit": 2 * weights * rate / operations,
                }
            else:
                read = figures["decode_gb_per_s"]
                results[case] = {"tank": figures["decode_tokens_per_s"], "goal": goal, "GB/s": read}
                results[case]["share of limit"] = read * 1e9 / bandwidth
            print(case, results[case], flush=True)
        if name == "fp8":
            others["top-k 200 and top-p, as a share of greedy"] = sampling_share(model)
        else:
            del eager, tensors
        del model
    gc.collect()
    torch.cuda.empty_cache()
    others["seconds to the first token"] = first_token_seconds(args.folder / "fp8", args.folder / "start-up")
    try:
        time_baselines(eager, results, not args.no_transformers)
    finally:
        report = {"gpu": torch.cuda.get_device_name(), "cases": results, "others": others}
        for label, figures in (results | {"others": others}).items():
            print(f"{label}: {', '.join(f'{key} {value:,.2f}' for key, value in figures.items() if value)}")
        if args.json:
            args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
