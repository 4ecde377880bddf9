"""The KL divergence of tank's schemes and of llama.cpp's types from transformers in f32, with their sizes.

    pip install llama-cpp-python
    python -m benchmarks.quality.low_bit [CASE ...] [--model ID]

The texts are those of schemes.py. Every case is a compiled CPU bundle. A case in capitals is a file that
llama.cpp's quantizer writes, and llama.cpp runs it too. The exit status is 1 if a goal is missed.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import tank_export
import tank_runtime
from benchmarks.common.cpu_runners import LlamaCpp, quantized_by_llama_cpp
from benchmarks.quality.schemes import CALIBRATED, RUN_TOKENS, reference_logits, texts
from tank_runtime.machine.hardware import cpu_count
from tank_runtime.verify.quality import measure_quality

THEIRS = ("Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0", "Q3_K_M")
#: With an 8-bit head, which llama.cpp's files of this model have too.
OURS = {name: {"quant": name} for name in ("int8", "int4", "fp8-weight", "fp6")}
OURS |= {"int4-128": {"quant": "int4", "group_size": 128}, "int4" + CALIBRATED: {"quant": "int4"}}
#: The most KL, as a share of what llama.cpp gets from one of its types.
GOALS = {"int8": ("Q8_0", 1.0), "int4": ("Q4_0", 1.0), "int4" + CALIBRATED: ("Q4_0", 0.5)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join([*THEIRS, *OURS])}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M", help="a Hugging Face id or folder")
    args = parser.parse_args()
    windows, calibration = texts(args.model)
    expected, theirs, missed = reference_logits(args.model, windows), {}, False

    def divergence(logits) -> float:
        return measure_quality(logits, lambda w: expected[tuple(w)], windows, lambda _: None)["kl_divergence"]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "calibration.txt").write_text(calibration, encoding="utf-8")
        wide = tank_export.convert(args.model, folder / "bf16.gguf", gguf_type="bf16")
        for case in args.cases or [*THEIRS, *OURS]:
            if case in OURS:
                source, options, note = args.model, OURS[case] | {"head_quant": "int8"}, ""
                options |= {"calibration": folder / "calibration.txt"} if CALIBRATED in case else {}
            else:
                source, options = quantized_by_llama_cpp(wide, case), {}
                theirs[case] = divergence(LlamaCpp(source, cpu_count(), 1, RUN_TOKENS).logits)
                note = f"llama.cpp: {source.stat().st_size / 1e6:.0f} MB, KL {theirs[case]:.4f}"
            # The cache is llama.cpp's default.
            bundle = tank_export.build(source, folder / "bundle", target="cpu", kv_dtype="f16", **options)
            found, size = (
                divergence(tank_runtime.load(bundle).logits),
                (bundle / "params.irpa").stat().st_size,
            )
            if case in GOALS and GOALS[case][0] in theirs:
                kind, share = GOALS[case]
                missed |= found > share * theirs[kind]
                note = f"{found / theirs[kind]:.2f} of {kind}'s (goal {share})"
            print(f"{case:18} {size / 1e6:4.0f} MB, KL {found:.4f}  {note}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
