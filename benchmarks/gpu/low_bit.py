"""Checks and times the Llama-3.1-8B shape with low-bit weights on this GPU, beside fp8 and bf16.

    python -m benchmarks.gpu.low_bit FOLDER [BUNDLE ...] [--build-only TARGET]

FOLDER holds the bundles. Those that are missing are built, which needs the compiler; the rest of this does
not. Weights are seeded, and each bundle is checked against the eager model before it is timed.
"""

from __future__ import annotations

import sys
from pathlib import Path

import tank_runtime
from benchmarks.common.gpu_bundles import chosen_bundles, timed
from benchmarks.quality import agreement
from tank_runtime.verify.speed import Workload

PRESET, PAGES = "llama-3.1-8b", 1024
BUILDS = {
    "bf16": (PRESET, {}),
    "fp8": (PRESET, {"quant": "fp8", "kv_dtype": "fp8"}),
    "fp6": (PRESET, {"quant": "fp6"}),
    "int4": (PRESET, {"quant": "int4", "group_size": 128, "head_quant": "fp8"}),
    "q4_k_m": (f"{PRESET}-q4_k_m", {}),
}
WORK = {
    "batch 1": Workload(1, 1024, 128),
    "batch 16": Workload(16, 1024, 64),
    "prefill": Workload(1, 2048, 1),
}
#: Tokens a second, or a share of another bundle's.
GOALS = {
    ("int4", "batch 1"): (400, None),
    ("q4_k_m", "batch 1"): (340, None),
    ("int4", "batch 16"): (1, "fp8"),
    ("int4", "prefill"): (1 / 1.15, "bf16"),
    ("fp6", "prefill"): (1 / 1.15, "bf16"),
}


def measure(bundle: Path, preset: str) -> dict[str, float]:
    model = tank_runtime.load(bundle, PAGES, prefix_cache=False, random_weights=agreement.SEED)
    if not agreement.check(model, *agreement.eager_model(bundle, model.manifest, preset)).passed:
        sys.exit(f"{bundle} does not agree with the eager model.")
    return timed(model, bundle.name, WORK)


def main() -> None:
    rates = {each.name: measure(each, BUILDS[each.name][0]) for each in chosen_bundles(__doc__, BUILDS)}
    for (name, work), (goal, baseline) in GOALS.items():
        if name in rates and (baseline is None or baseline in rates):
            goal *= rates[baseline][work] if baseline else 1
            print(f"{name}, {work}: {rates[name][work] / goal:.2f} of the goal of {goal:,.0f} tokens/s")


if __name__ == "__main__":
    main()
