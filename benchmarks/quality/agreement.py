"""Checks a bundle's logits against the eager model, and that planted faults fail the same check.

    python -m benchmarks.quality.agreement BUNDLE [--preset llama-3.1-8b]

With --preset, the bundle is that preset's and both sides get the same seeded weights. This needs torch but
not the compiler. The error of a position is the length of the difference of the logits over the length of
the eager logits, both centred. A case's error is the mean over its positions.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

import tank_runtime
from sharktank_like.layers import Numerics
from sharktank_like.model.eager import sequence_step
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from sharktank_like.tensors import DTYPES
from tank_export.building.options import WEIGHT_OPTIONS
from tank_export.building.plan import make_plan
from tank_runtime.bundle.manifest import Manifest
from tank_runtime.device.seeded import seeded_weights
from tank_runtime.device.weights import load_program
from tank_runtime.model import Model

#: With fp8 activations, two correct programs round ties differently, and single rows are not rounded.
TOLERANCES = {"fp8": 0.10, "other": 0.03}
#: With experts, rounding also sends tokens to other ones. There the tolerance is this many times the distance
#: between the eager model with and without rounding: two correct programs are each about that far from it.
SPARSE_FACTOR = 2
SEED, DECODED = 0, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def eager_model(bundle: Path, manifest: Manifest, preset: str | None) -> tuple[Transformer, dict]:
    """The model, and its tensors by name."""
    options, layout = manifest.options, manifest.model.pools[0]
    if preset:
        given = {name: options[name] for name in options.keys() & WEIGHT_OPTIONS}
        checkpoint, tensors = make_plan(preset, given, compiled=True).checkpoint, {}
        for name, raw in seeded_weights(manifest.parameters, SEED).items():
            type_ = manifest.parameters[name]
            tensors[name] = torch.from_numpy(raw).to(DEVICE).view(DTYPES[type_.dtype]).reshape(type_.shape)
    else:
        checkpoint = open_source(bundle)
        tensors = {name: tensor.load().to(DEVICE) for name, tensor in checkpoint.tensors.items()}
    numerics = Numerics(options["dtype"], layout.dtype, layout.page_size)
    return Transformer(checkpoint, numerics, tensors.__getitem__), tensors


@torch.no_grad()
def eager_logits(eager: Transformer, tokens: np.ndarray) -> np.ndarray:
    """In pieces, since the reference's attention holds every score at once."""
    pages = -(-len(tokens) // eager.numerics.page_size)
    cache, parts = eager.new_pools(pages + 1, DEVICE), []
    for start in range(0, len(tokens), 1024):
        step = sequence_step(
            tokens[start : start + 1024].tolist(), range(1, pages + 1), cache, start, eager.layout.parts
        )
        parts.append(eager.forward(step).cpu().numpy())
    return np.concatenate(parts)


def error(have: np.ndarray, want: np.ndarray) -> float:
    have, want = (x - x.mean(-1, keepdims=True) for x in (have, want))
    return float(np.mean(np.linalg.norm(have - want, axis=-1) / np.linalg.norm(want, axis=-1)))


def prompt(model: Model, length: int) -> np.ndarray:
    try:
        return np.array(model.tokenizer.encode(topics["specialnames"])[:length])
    except tank_runtime.TankError:
        return np.random.default_rng(SEED).integers(model.vocab_size, size=length)


@dataclasses.dataclass
class Report:
    tolerance: float
    passed: bool = True

    def add(self, case: str, value: float, fault: bool = False) -> None:
        good = value > self.tolerance if fault else value <= self.tolerance
        self.passed &= good
        print(f"{'planted: ' * fault + case:44} {value:8.4f}  {'ok' if good else 'WRONG'}", flush=True)


def sparse_tolerance(eager: Transformer, tokens: np.ndarray, want: np.ndarray) -> float:
    formats = {
        name: dataclasses.replace(f, activations="wide") for name, f in eager.checkpoint.formats.items()
    }
    unrounded = Transformer(
        dataclasses.replace(eager.checkpoint, formats=formats), Numerics(), eager.parameter
    )
    return max(TOLERANCES["other"], SPARSE_FACTOR * error(want[:400], eager_logits(unrounded, tokens[:400])))


def check(model: Model, eager: Transformer, tensors: dict, length: int = 2048) -> Report:
    rounds = model.manifest.options["quant"] in ("fp8", "fp8-static", "fp8-pow2", "fp8-block")
    pools = model.manifest.model.pools
    report = Report(TOLERANCES["fp8" if rounds or any("fp8" in each.dtype for each in pools) else "other"])
    size, length = model.page_size, min(length, model.max_seq_len - 1)
    tokens = prompt(model, length)
    want, blocks = eager_logits(eager, tokens), -(-length // size)
    if eager.config.routers:
        report.tolerance = sparse_tolerance(eager, tokens, want)
    print(f"{'case':44} {'error':>8}  tolerance {report.tolerance:.3f}")
    # The last pages of a pool that is too large for 32-bit offsets, in no order.
    pool = blocks + 1 + (2**32 // model.manifest.model.tensors[0][0] if DEVICE == "cuda" else 0)
    cache, table = model.new_cache(pool), pool - 1 - np.random.default_rng(SEED).permutation(blocks)

    def decode(positions: np.ndarray, pages: np.ndarray = table) -> float:
        tables = np.tile(pages, (len(positions), 1))
        return error(
            model.decode(tokens[positions, None], positions + 1, positions, tables, cache)[:, 0],
            want[positions],
        )

    for count in (*(count for count in (9, 24, 50, 100, 200, 400) if count < length), length):
        have = model.prefill(tokens[None, :count], [count], table[None], cache)[0]
        report.add(f"prefill, {count} tokens", error(have, want[:count]))
    last = np.arange(length - DECODED, length)
    report.add("decode, batch 1", np.mean([decode(position[None]) for position in last]))
    for batch in (4, 64):
        report.add(f"decode, batch {batch}", decode(np.linspace(size, length - 1, batch).astype(int)))

    # Scales that are packed into bytes cannot be multiplied.
    names = (
        "ffn_down.weight",
        "ffn_down.weight:d",
        "ffn_down_exps.weight:d",
        "ffn_norm.weight",
        "attn_output.weight",
    )
    names = (f"blk.{eager.config.layers // 2}.{name}" for name in names)
    wrong = next(name for name in names if name in tensors and tensors[name].is_floating_point())
    tensors[wrong] = tensors[wrong] * 4
    report.add(
        "one scale 4 times too large", error(have[:200], eager_logits(eager, tokens[:200])), fault=True
    )
    tensors[wrong] = tensors[wrong] / 4
    swapped = table.copy()
    swapped[[0, 3]] = table[[3, 0]]
    report.add("two swapped pages", decode(np.array([size // 2, 3 * size + size // 2]), swapped), fault=True)
    return report


def check_entry_points(
    bundle: Path, manifest: Manifest, eager: Transformer, seed: int | None, report: Report
) -> None:
    """`prefill_bs1` and `decode_bs1`, as another IREE host calls them."""
    program, model = load_program(bundle, manifest, seed=seed), manifest.model
    tokens = np.random.default_rng(SEED).integers(model.vocab_size, size=2 * model.page_size)
    pools = [program.device.empty((3, elements), dtype) for elements, dtype in model.tensors]
    want, count = eager_logits(eager, tokens), len(tokens) - 5

    def call(name: str, *arrays: list) -> np.ndarray:
        (logits,) = program.run(
            name, *(program.device.upload(np.array(a, np.int64), "i64") for a in arrays), *pools
        )
        return program.device.download(logits, np.float32)[0]

    report.add("prefill_bs1", error(call("prefill_bs1", [tokens], [count], [[2, 1]])[:count], want[:count]))
    report.add(
        "decode_bs1",
        error(call("decode_bs1", [[tokens[count]]], [count + 1], [count], [[2, 1]]), want[count]),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--preset")
    args = parser.parse_args()
    seed = SEED if args.preset else None
    model = tank_runtime.load(args.bundle, random_weights=seed)
    eager, tensors = eager_model(args.bundle, model.manifest, args.preset)
    report = check(model, eager, tensors)
    check_entry_points(args.bundle, model.manifest, eager, seed, report)
    return not report.passed


if __name__ == "__main__":
    sys.exit(main())
