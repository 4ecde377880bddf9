"""The mean KL divergence of each quantization scheme from transformers in f32.

    python -m benchmarks.quality.schemes [CASE ...] [--eager] [--model ID]

It measures compiled CPU bundles, or with --eager the eager model. The text is the first three runs of 512
tokens of `pydoc_data.topics`. A case that ends in "+calibration" is calibrated on later paragraphs of the
same manual that are not in that text. The exit status is 1 if a case misses its limit.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import tank_export
import tank_runtime
from sharktank_like.formats import SCHEMES
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from tank_export.building.plan import make_plan
from tank_runtime.verify.quality import measure_quality

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS, RUN_TOKENS, CALIBRATED = 3, 512, "+calibration"
ROUNDED = {scheme: {"quant": scheme} for scheme in SCHEMES if "int" not in scheme} | {
    "head-fp8": {"head_quant": "fp8"}
}
CASES = {"f32": {"dtype": "f32"}, "kv-fp8": {"kv_dtype": "fp8"}} | ROUNDED
CASES |= {name + CALIBRATED: options for name, options in ROUNDED.items()}
#: They are stated for MODEL. Larger models lose less.
LIMITS = {"f32": 1e-6, "fp8": 0.03, "fp8-static": 0.045, "fp6": 0.06}


def texts(model: str) -> tuple[list[list[int]], str]:
    """The windows to measure on, and a calibration text that shares no paragraph with them."""
    tokenizer, manual = transformers.AutoTokenizer.from_pretrained(model), "\n".join(topics.values())
    tokens = tokenizer.encode(manual[:20_000], add_special_tokens=False)[: RUNS * RUN_TOKENS]
    held_out = tokenizer.decode(tokens)
    paragraphs = dict.fromkeys(manual[20_000:].split("\n\n"))
    calibration = "\n\n".join(text for text in paragraphs if text.strip()[:80] not in held_out)
    return [tokens[at : at + RUN_TOKENS] for at in range(0, len(tokens), RUN_TOKENS)], calibration


@torch.no_grad()
def reference_logits(model: str, windows: list[list[int]]) -> dict[tuple[int, ...], np.ndarray]:
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return {tuple(window): reference(torch.tensor([window])).logits[0].numpy() for window in windows}


def converted_logits(model: str, options: dict, folder: Path, compiled: bool):
    options = options | {"target": "cpu"}
    if compiled:
        return tank_runtime.load(tank_export.build(model, folder / "bundle", **options)).logits
    file = tank_export.convert(model, folder / "model.irpa", **options)
    plan = make_plan(file, {k: options[k] for k in options.keys() & {"target", "kv_dtype"}}, compiled=False)
    transformer = Transformer(plan.checkpoint, plan.numerics)
    return lambda tokens: eager.logits(transformer, tokens).numpy()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--eager", action="store_true", help="measure the eager model, and compile nothing")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face id or folder")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"unknown case {min(unknown)}")

    windows, calibration = texts(args.model)
    expected, divergences, missed = reference_logits(args.model, windows), {}, False
    print(f"{'case':24} {'KL':>8} {'top-1':>6} {'seconds':>8}")
    for case in args.cases or CASES:
        plain, start = case.removesuffix(CALIBRATED), time.perf_counter()
        with tempfile.TemporaryDirectory() as name:
            folder, options = Path(name), CASES[case]
            if case != plain:
                (folder / "calibration.txt").write_text(calibration, encoding="utf-8")
                options = options | {"calibration": folder / "calibration.txt"}
            logits = converted_logits(args.model, options, folder, compiled=not args.eager)
            result = measure_quality(logits, lambda window: expected[tuple(window)], windows, lambda _: None)
            del logits
        divergence = divergences[case] = result["kl_divergence"]
        notes = []
        if plain in LIMITS:
            missed |= divergence > LIMITS[plain]
            notes.append(f"{'within' if divergence <= LIMITS[plain] else 'ABOVE'} {LIMITS[plain]:g}")
        if case != plain and plain in divergences:
            missed |= divergence >= divergences[plain]
            notes.append(f"{divergence / divergences[plain] - 1:+.0%} against plain rounding (aim: -33%)")
        figures = f"{divergence:8.4f} {result['top1_agreement']:6.1%} {time.perf_counter() - start:8.0f}"
        print(f"{case:24} {figures}  {', '.join(notes)}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
