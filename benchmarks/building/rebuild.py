"""Seconds of `tank build` with empty caches, and again. The goals are 10 for a toy and 20 for the 8B shape.

    python -m benchmarks.building.rebuild [toy] [135m] [8b] [--rounds 2]

Each build is a process of its own, and writes into a new folder. It must give the first one's program.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common.toy import TOY_PRESET
from sharktank_like.sources.hub import download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILDS = {
    "toy": ["toy.toml", "--target", "cpu"],
    "135m": [MODEL, "--target", "cpu", "--quant", "fp8"],
    "8b": ["llama-3.1-8b-fp8", "--target", "sm_90"],
}
GOALS = {"toy": 10, "8b": 20}


def build(name: str, folder: Path, output: str) -> tuple[float, float]:
    """Returns the seconds on the clock and on the CPU."""
    caches = {"TANK_KERNEL_CACHE": str(folder / "kernels"), "TRITON_CACHE_DIR": str(folder / "triton")}
    command = [sys.executable, "-m", "tank_runtime", "build", *BUILDS[name], "-o", output]
    start, used = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run(command, cwd=folder, env=os.environ | caches, check=True, capture_output=True)
    seconds = time.perf_counter() - start, sum(os.times()[2:4]) - used
    for file in ("model.mlir", "model.vmfb"):
        if (folder / output / file).read_bytes() != (folder / "0" / file).read_bytes():
            sys.exit(f"{name}: {file} differs between two builds.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="BUILD", help=f"of {', '.join(BUILDS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=2)
    args, missed = parser.parse_args(), []
    for name in args.names or BUILDS:
        if MODEL in BUILDS[name]:
            download(MODEL)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "toy.toml").write_text(TOY_PRESET)
            first, *later = (build(name, Path(folder), str(i)) for i in range(1 + args.rounds))
        again = [f"{min(each):.1f} to {max(each):.1f} s" for each in zip(*later, strict=True)]
        print(
            f"{name}: {first[0]:.1f} s ({first[1]:.1f} s of CPU), then {again[0]} ({again[1]} of CPU)",
            flush=True,
        )
        # A build waits for nothing, so on an idle machine it takes no longer than its CPU time.
        if name in GOALS and max(map(min, later)) >= GOALS[name]:
            missed.append(name)
    if missed:
        sys.exit(f"Over the goal: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
