"""Times tile sizes for a preset on this GPU, as `tank tune` does for a bundle.

    python -m benchmarks.gpu.tune llama-3.1-8b --quant fp8 fp6 --output TABLE

The tables that come with tank are export/tank_export/kernels/gpu/tiles/TARGET.json. TABLE gets the tiles that
are faster than the present ones. The last line says what a decode step gains, so it shows how near the rules
for shapes without a table come. This needs no IREE.
"""

from __future__ import annotations

import argparse
import re
from collections import Counter
from pathlib import Path

import torch

from sharktank_like import ops
from sharktank_like.model.eager import fresh_step
from sharktank_like.model.transformer import Transformer
from sharktank_like.tensors import DTYPES
from tank_export.building.plan import make_plan
from tank_export.kernels.gpu.tiles import Tiles
from tank_export.targets import Target, find_target
from tank_export.tuning.candidates import problems
from tank_export.tuning.timing import tune


def ops_of(preset: str, target: Target, options: dict[str, str]) -> list[ops.Op]:
    """Each call in a step."""
    plan, seen = make_plan(preset, {"target": target.name, **options}, compiled=True), []
    types = {name: tensor.type for name, tensor in plan.checkpoint.tensors.items()}
    model = Transformer(
        plan.checkpoint,
        plan.numerics,
        lambda name: torch.empty(types[name].shape, dtype=DTYPES[types[name].dtype], device="meta"),
        lambda site, op, operands, result: seen.append(op),
    )
    model.forward(fresh_step(model, [0, 0], "meta"))
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset")
    parser.add_argument("--quant", nargs="+", default=["fp8"])
    parser.add_argument("--kv-dtype")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--only", default="", help="a pattern for the keys to tune")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    target = find_target("auto")
    options = {name: value for name in ("kv_dtype", "group_size") if (value := getattr(args, name))}
    for quant in args.quant:
        found = problems(ops_of(args.preset, target, options | {"quant": quant}), Tiles(target))
        chosen, step = [each for each in found if re.search(args.only, each.key)], Counter()
        for key, before, after, tile in tune(chosen, target, args.output):
            print(f"{key}: {before:.1f} to {after:.1f} µs  {tile}", flush=True)
            calls = sum(each.key == key for each in chosen) * bool(re.search("^decode|rows 1$", key))
            step.update(before=calls * before, after=calls * after)
        print(f"{quant}, one row: {step['before']:,.0f} µs before, {step['after']:,.0f} tuned")


if __name__ == "__main__":
    main()
