"""A token's time under stock IREE with a small and a large cache, beside tank's kernels on the same export.

    python -m benchmarks.building.stock FOLDER

FOLDER keeps SmolLM2-135M's export and both VMFBs. They run in `examples/host.py`, and must agree.
"""

from __future__ import annotations

import argparse
import runpy
import subprocess
import sys
import time
from pathlib import Path

import tank_export

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS, ROUNDS = [504], 16, 3
FLAGS = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
FLAGS += ["--iree-llvmcpu-target-cpu=host"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    bundle, stock = folder / "bundle", folder / "stock.vmfb"
    if not stock.exists():
        tank_export.build(MODEL, bundle, target="cpu", kv_dtype="f16", entry_points="step")
        compiler = Path(sys.executable).with_name("iree-compile")
        subprocess.run([compiler, bundle / "model.mlir", "-o", stock, *FLAGS], check=True)
    host_type, replies = runpy.run_path(str(Path(__file__).parents[2] / "examples/host.py"))["Host"], []
    for name, vmfb, pages in (
        ("tank", bundle / "model.vmfb", 512),
        ("stock", stock, 8),
        ("stock", stock, 512),
    ):
        host, times = host_type(bundle, vmfb, "local-task", pages), []
        replies.append(host.generate(PROMPT, TOKENS))
        if replies[-1] != replies[0]:
            sys.exit(f"{name} gives {replies[-1]}, and tank's kernels {replies[0]}.")
        for _ in range(ROUNDS):
            start = time.perf_counter(), time.process_time()
            host.generate(PROMPT, TOKENS)
            times.append((time.perf_counter() - start[0], time.process_time() - start[1]))
        clock, cpu = (
            f"{1e3 * min(t) / TOKENS:.1f} to {1e3 * max(t) / TOKENS:.1f} ms" for t in zip(*times, strict=True)
        )
        print(f"{name}, {pages} pages: {clock} a token ({cpu} of CPU)", flush=True)


if __name__ == "__main__":
    main()
