"""What the benchmarks of presets on a GPU share: their command line, their bundles and their timing."""

from __future__ import annotations

import argparse
import gc
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import tank_runtime
from tank_runtime.verify.speed import Workload, measure_speed

WORK = {"batch 1": Workload(1, 1024, 128), "batch 64": Workload(64, 256, 32), "prefill": Workload(1, 2048, 1)}


def chosen_bundles(
    description: str, builds: dict[str, tuple[str, dict]], built: Callable[[Path], object] = id
) -> Iterator[Path]:
    """Those that the command line asks to time. `builds` has the preset and the options of each."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("bundles", nargs="*", metavar="BUNDLE", help=f"of {', '.join(builds)} (default: all)")
    parser.add_argument("--build-only", metavar="TARGET", help="build for another machine, and time nothing")
    args = parser.parse_args()
    for name in args.bundles or builds:
        (preset, options), bundle = builds[name], args.folder / name
        if not bundle.exists():
            import tank_export

            tank_export.build(preset, bundle, **{"target": args.build_only} | options)
        built(bundle)
        if not args.build_only:
            yield bundle
            gc.collect()
            torch.cuda.empty_cache()


def timed(model: tank_runtime.Model, label: str, works: dict[str, Workload] = WORK) -> dict[str, float]:
    """Prints and returns the tokens a second of each."""
    rates = {}
    for name, work in works.items():
        figures = measure_speed(model, work, 3, 0, lambda: None)
        rate = rates[name] = figures["prefill_tokens_per_s" if name == "prefill" else "decode_tokens_per_s"]
        more = f"{2048e3 / rate:.1f} ms" if name == "prefill" else f"{figures['decode_gb_per_s']:,.0f} GB/s"
        print(f"{label}, {name}: {rate:,.0f} tokens/s, {more}", flush=True)
    return rates
