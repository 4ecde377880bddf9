"""Times a model on this CPU beside llama.cpp with Q8_0: the same threads, interleaved in one run.

    pip install llama-cpp-python    # compiles llama.cpp for this CPU
    python -m benchmarks.cpu.dense HuggingFaceTB/SmolLM2-135M-Instruct FOLDER [--quant int8 fp8]

FOLDER keeps the bundles and the GGUF file between runs. A figure is the median of the rounds, and a ratio
is the median of the rounds' ratios.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

from benchmarks.common.cpu_runners import (
    POSITIONS,
    LlamaCpp,
    Tank,
    divergence,
    peak_megabytes,
    rates,
    ratio,
    seconds,
)
from benchmarks.common.read_limit import ReadLimit

#: Sequences, the tokens before the timed part, timed steps (0 times the prompt), and the ratio to reach.
CASES = {
    "decode, batch 1": (1, 16, 16, 1.2),
    "prefill, 512 tokens": (1, 512, 0, 2.0),
    "decode, batch 8": (8, 16, 6, 1.0),
    "decode at context 2,048": (1, 2048, 8, 1.0),
}


def python_share(tank: Tank) -> float:
    """Of a decode step, the time outside IREE's submission and wait."""
    device, inside = tank.model._session.program.device, []

    def timed(name: str) -> object:
        call = getattr(device, name)
        return mock.patch.object(device, name, lambda *args: inside.append(seconds(lambda: call(*args))))

    with tank.started([[1, 2, 3]]) as step:
        step()
        with timed("submit"), timed("wait"):
            total = seconds(step, 50)
    return 1 - sum(inside) / total


def prepare(source: str, folder: Path, schemes: list[str]) -> dict[str, Path]:
    paths = {scheme: folder / scheme for scheme in schemes} | {"llama.cpp": folder / "q8_0.gguf"}
    folder.mkdir(parents=True, exist_ok=True)
    for name, path in paths.items():
        command = [
            "build",
            "--target",
            "cpu",
            "--quant",
            name,
            "--head-quant",
            {"keep": "keep", "int8": "int8", "int4": "int8"}.get(name, "fp8"),
        ]
        if not path.exists():
            command = ["convert", "--gguf-type", "q8_0"] if name == "llama.cpp" else command
            subprocess.run([sys.executable, "-m", "tank_runtime", *command, source, "-o", path], check=True)
    return paths


def main() -> None:
    from tank_runtime.machine.hardware import cpu_count
    from tank_runtime.verify.speed import weight_bytes_per_step

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quant", nargs="+", default=["int8", "fp8"])
    parser.add_argument("--threads", type=int, default=cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    paths = prepare(args.source, args.folder, args.quant)
    tanks = {scheme: Tank(paths[scheme], args.threads) for scheme in args.quant}
    llamas = {n: LlamaCpp(paths["llama.cpp"], args.threads, n, POSITIONS if n == 1 else 256) for n in (1, 8)}
    print("llama.cpp:", llamas[1].features())

    for scheme, tank in tanks.items():
        tokens = tank.model.tokenizer.encode(topics["specialnames"])[:48]
        apart = divergence(llamas[1].logits(tokens), tank.model.logits(tokens))
        print(f"{scheme}: KL from llama.cpp {apart:.3f}; Python takes {python_share(tank):.1%} of a token")
        if not apart < 0.15:
            sys.exit("The two do not compute the same model.")

    for case, (batch, length, steps, goal) in CASES.items():
        runners = tanks | {"llama.cpp": llamas[batch]}
        if case == "decode, batch 1":
            sizes = {scheme: weight_bytes_per_step(tank.model.manifest) for scheme, tank in tanks.items()}
            runners |= {f"reading {scheme}": ReadLimit(size, args.threads) for scheme, size in sizes.items()}
        found = rates(runners, (batch, length, steps), args.rounds * (3 if steps else 1))
        print(f"{case} (goal {goal}): llama.cpp {statistics.median(found['llama.cpp']):.1f} tokens/s")
        for scheme in tanks:
            rate = statistics.median(found[scheme])
            line = f"  {scheme} {rate:.1f}, ratio {ratio(found, scheme, 'llama.cpp')}"
            if (limit := f"reading {scheme}") in found:
                line += f"; {ratio(found, scheme, limit)} of {runners[limit].speed(found[limit])}"
            print(line, flush=True)
    peaks = {name: peak_megabytes(path, args.threads) for name, path in paths.items()}
    shown = (f"{name} {peak:.0f} MB, ratio {peak / peaks['llama.cpp']:.2f}" for name, peak in peaks.items())
    print("peak memory (goal: at most 1.25):", "; ".join(shown))


if __name__ == "__main__":
    main()
