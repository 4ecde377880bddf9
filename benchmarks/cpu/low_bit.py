"""Times tank and llama.cpp on the same low-bit GGUF files: the same threads, interleaved in one run.

    pip install llama-cpp-python    # compiles llama.cpp for this CPU
    python -m benchmarks.cpu.low_bit FOLDER [CASE ...]

The model has a preset's shape and seeded weights, and llama.cpp quantizes it. FOLDER keeps the files and the
bundles between runs. A figure is the median of the rounds, and a ratio is the median of the rounds' ratios.
"""

from __future__ import annotations

import argparse
import dataclasses
import re
import sys
from pathlib import Path

import numpy as np

from benchmarks.common.cpu_runners import LlamaCpp, Tank, peak_megabytes, quantized_by_llama_cpp, rates, ratio
from benchmarks.common.read_limit import ReadLimit
from tank_runtime.machine.hardware import cpu_count
from tank_runtime.verify.numbers import centred, overall, row_errors
from tank_runtime.verify.speed import weight_bytes_per_step

#: llama.cpp's file; the options with which tank quantizes the f16 file, if it does not take that same file;
#: and the ratios to reach in decode and prefill.
CASES = {
    "Q4_K_M": ("Q4_K_M", {}, 1.15, 2.0),
    "Q8_0": ("Q8_0", {}, 1.15, 2.0),
    "int8": ("Q8_0", {"quant": "int8", "head_quant": "int8"}, 1.3, 2.0),
}
SHARE_OF_LIMIT = 0.92
DECODE, PREFILL = (1, 16, 8), (1, 512, 0)
#: Both round activations to 8 bits, each in its own way.
TOLERANCE = 0.08


def write_seeded(preset: str, path: Path) -> None:
    import torch

    from sharktank_like.sources.opening import open_source
    from sharktank_like.tensors import DTYPES, LazyTensor
    from sharktank_like.writers.gguf import GgufOutput
    from tank_export.building.describing import describe_parameters
    from tank_runtime.device.seeded import seeded_weights

    shape = open_source(preset)
    raw = seeded_weights(describe_parameters(shape), 0)
    tensors = {
        name: LazyTensor(
            t.type, torch.from_numpy(raw[name]).view(DTYPES[t.type.dtype]).view(t.type.shape).detach
        )
        for name, t in shape.tensors.items()
    }
    checkpoint = dataclasses.replace(shape, tensors=tensors, has_weights=True)
    output = GgufOutput(checkpoint, lambda writer: writer.add_tokenizer_model("none"))
    output.write(path, dict.fromkeys(output.tensors.matrices, "f16"), "f16")


def shortened(preset: str, layers: int, folder: Path) -> str:
    from sharktank_like.sources.locate import presets

    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "preset.toml").write_text(
        re.sub(r"(?m)^layers = \d+", f"layers = {layers}", presets()[preset].read_text())
    )
    return str(path)


def prepare(folder: Path, preset: str, case: str, target: str) -> tuple[Path, Path]:
    """llama.cpp's file and tank's bundle."""
    (kind, options, *_), wide = CASES[case], folder / "f16.gguf"
    if not (folder / f"{kind}.gguf").exists() and not wide.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_seeded(preset, wide)
    file, bundle = quantized_by_llama_cpp(wide, kind), folder / f"{case}-{target}"
    if not bundle.exists():
        import tank_export

        tank_export.build(wide if options else file, bundle, target=target, max_seq_len=2048, **options)
    return file, bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--preset", default="llama-3.2-1b")
    parser.add_argument("--layers", type=int, help="fewer than the preset's")
    parser.add_argument("--target", default="cpu", help="a lower level than this CPU's, such as avx2")
    parser.add_argument("--threads", type=int, default=cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    preset = shortened(args.preset, args.layers, args.folder) if args.layers else args.preset
    paths = {case: prepare(args.folder, preset, case, args.target) for case in args.cases or CASES}
    for case, (file, bundle) in paths.items():
        tank, llama = Tank(bundle, args.threads), LlamaCpp(file, args.threads, 1, 1024)
        tokens = np.random.default_rng(0).integers(tank.model.vocab_size, size=16).tolist()
        error = overall(row_errors(centred(tank.model.logits(tokens)), centred(llama.logits(tokens))))
        print(f"{case}: logits differ by {error:.3f}; llama.cpp has {llama.features()}")
        if not error < TOLERANCE:
            sys.exit("The two do not compute the same model.")
        runners, limit = (
            {"tank": tank, "llama.cpp": llama},
            ReadLimit(weight_bytes_per_step(tank.model.manifest), args.threads),
        )
        decode = rates(runners | {"limit": limit}, DECODE, 3 * args.rounds)
        share = f"{ratio(decode, 'tank', 'limit')} of {limit.speed(decode['limit'])}"
        print(f"  decode reads {share} (goal {SHARE_OF_LIMIT})")
        found = {"decode": decode, "prefill": rates(runners, PREFILL, args.rounds)}
        for (name, each), goal in zip(found.items(), CASES[case][2:], strict=True):
            ours, theirs = (np.median(each[runner]) for runner in runners)
            shown = f"{ours:.1f} tokens/s, llama.cpp {theirs:.1f}, ratio {ratio(each, *runners)}"
            print(f"  {name}: {shown} (goal {goal})", flush=True)
        stored, peak = (bundle / "params.irpa").stat().st_size, peak_megabytes(bundle, args.threads) * 1e6
        size, theirs = file.stat().st_size, peak_megabytes(file, args.threads) * 1e6
        shares = (
            f"params.irpa {stored / size:.2f}, process {peak / size:.2f}, llama.cpp's {theirs / size:.2f}"
        )
        print(f"  of the file's {size / 1e6:.0f} MB: {shares}")


if __name__ == "__main__":
    main()
