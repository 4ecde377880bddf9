"""Seconds until the README's first command prints its first word, with nothing built. The goal is 12.

    python -m benchmarks.building.first_word [--rounds 3]

The model is downloaded first, and that is not timed. Each round has an empty cache, and is followed by a run
that finds the bundle there. The reply must name Paris.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from sharktank_like.sources.hub import download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTING = ["--quant", "int8", "--head-quant", "int8"]
COMMAND = ["generate", MODEL, "--chat", *SETTING, "--prompt", "What is the capital of France?"]


def first_word(cache: str) -> float:
    start, environment = time.perf_counter(), os.environ | {"TANK_CACHE": cache}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [sys.executable, "-m", "tank_runtime", *COMMAND], env=environment, **pipes
    ) as process:
        reply = process.stdout.read(1)
        seconds = time.perf_counter() - start
        reply += process.stdout.read()
    if b"Paris" not in reply:
        sys.exit(f"The reply is wrong: {reply!r}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = []
    download(MODEL)
    for _ in range(parser.parse_args().rounds):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append((first_word(cache), first_word(cache)))
    for name, times in zip(("the first time", "again"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.1f} s, from {min(times):.1f} to {max(times):.1f}")


if __name__ == "__main__":
    main()
