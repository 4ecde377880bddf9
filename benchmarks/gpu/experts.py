"""Checks and times two sparse shapes on this GPU, and their layer of experts beside torch's grouped products.

    python -m benchmarks.gpu.experts FOLDER [BUNDLE ...] [--build-only TARGET]

FOLDER holds the bundles. Those that are missing are built, which needs the compiler; the rest of this does
not. Weights are seeded. The layers are timed on the inputs that the model's middle layer really gets.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import triton.testing

import tank_runtime
from benchmarks.common.gpu_bundles import chosen_bundles, timed
from benchmarks.quality import agreement
from sharktank_like import ops
from sharktank_like.model.transformer import Transformer
from sharktank_like.ops.linear import gated
from tank_export.kernels.gpu.backend import GpuBackend
from tank_export.kernels.gpu.direct import DirectRecorder
from tank_export.targets import find_target

#: Their build options, and the tokens a second to reach at batch 1.
PRESETS = {"qwen3-30b-a3b": ({"quant": "fp8"}, 350), "gpt-oss-20b": ({}, 380)}
PAGES = 1200


def observed_layers(eager: Transformer) -> list[tuple[ops.Experts, dict]]:
    """Each layer of experts with its operands, on a prompt of 1,024 tokens."""
    seen: list = []
    eager.observer = lambda _, op, given, out: isinstance(op, ops.Experts) and seen.append((op, given))
    agreement.eager_logits(eager, np.random.default_rng(1).integers(eager.config.vocab_size, size=1024))
    eager.observer = None
    return seen


def with_torch(op: ops.Experts, t: dict) -> tuple[Callable[[], torch.Tensor], Callable[[], object]]:
    """The whole layer, and its two products alone. Torch has none for MXFP4 here, so that is in bf16."""
    count, chosen, fp8 = op.routing.experts, op.routing.chosen, op.formats[0].activations == "dynamic"

    def joined(kind: str, *names: str) -> torch.Tensor:
        parts = [t[f"{name}_{kind}"] for name in names]
        if kind == "weight" and not fp8:
            parts = [
                op.formats[0].dequantize(p, t[f"{n}_scale"]).bfloat16()
                for p, n in zip(parts, names, strict=True)
            ]
        return torch.cat([part.unflatten(0, (count, -1)) for part in parts], 1)

    kinds = ["weight", *["scale"] * fp8, *["bias"] * bool(op.bias)]
    first, second = ({kind: joined(kind, *names) for kind in kinds} for names in (("gate", "up"), ("down",)))
    products: dict[int, Callable[[], torch.Tensor]] = {}

    def product(x: torch.Tensor, stack: dict, ends: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        if fp8:
            scale = x.abs().amax(1).float().clamp(min=1e-12) / 448
            given = (
                (x / scale[:, None]).to(torch.float8_e4m3fn),
                stack["weight"].mT,
                scale,
                stack["scale"][..., 0],
            )
            products[id(stack)] = lambda: torch._scaled_grouped_mm(
                *given, ends, out_dtype=torch.bfloat16, use_fast_accum=True
            )
        else:
            products[id(stack)] = lambda: torch._grouped_mm(x, stack["weight"].mT, ends)
        return products[id(stack)]() + stack["bias"][experts] if op.bias else products[id(stack)]()

    def layer() -> torch.Tensor:
        best, ids = t["logits"].topk(chosen)
        experts, order = ids.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(count, device="cuda"), right=True).int()
        x = torch.nn.functional.rms_norm(t["x"], (op.width,), t["norm"], op.norm.eps)[order // chosen]
        hidden = gated(op.gate, *product(x, first, ends, experts).chunk(2, 1), op.limit, op.slope)
        terms = product(hidden, second, ends, experts)[order.argsort()].unflatten(0, (-1, chosen))
        return t["residual"] + (best.softmax(1).bfloat16()[:, None] @ terms)[:, 0]

    return layer, lambda: [each() for each in products.values()]


def time_layer(op: ops.Experts, operands: dict, rows: int) -> None:
    t = operands | {name: operands[name].repeat(2, 1)[-rows:] for name in ("x", "logits")}
    t["residual"] = torch.zeros_like(t["x"])
    ours, (theirs, products) = DirectRecorder(GpuBackend(find_target("auto")), op, t), with_torch(op, t)
    ours.run()
    wanted = op(**t).float()
    errors = [((out - wanted).norm() / wanted.norm()).item() for out in (ours.outputs["out"], theirs())]
    if max(errors) > 0.05:
        sys.exit(f"The layers are off by {errors}.")
    times = [
        1e3 * triton.testing.do_bench_cudagraph(work, return_mode="median")
        for work in (ours.run, theirs, products)
    ]
    print(
        "a layer, {} rows: tank {:.0f} µs, torch {:.0f}, its products alone {:.0f}".format(rows, *times),
        end="; ",
    )
    print("off the reference by {:.3f} and {:.3f}".format(*errors), flush=True)


def measure(bundle: Path, goal: int) -> bool:
    model = tank_runtime.load(bundle, PAGES, prefix_cache=False, random_weights=agreement.SEED)
    eager, tensors = agreement.eager_model(bundle, model.manifest, bundle.name)
    if not agreement.check(model, eager, tensors).passed:
        print(f"{bundle} does not agree with the eager model.")
        return False
    timed(model, bundle.name)
    print(f"The goal at batch 1 is {goal} tokens/s.")
    layers = observed_layers(eager)
    routing = layers[0][0].routing
    distinct = np.mean([routing.weights(given["logits"][-64:])[0].any(0).sum().item() for _, given in layers])
    print(f"64 rows read {distinct:.1f} of {routing.experts} experts in a layer")
    for rows in (64, 2048):
        time_layer(*layers[len(layers) // 2], rows)
    return True


def main() -> int:
    passed, builds = True, {name: (name, options) for name, (options, _) in PRESETS.items()}
    for bundle in chosen_bundles(__doc__, builds):
        passed &= measure(bundle, PRESETS[bundle.name][1])
    return not passed


if __name__ == "__main__":
    sys.exit(main())
