"""KL against size for GGUF files from `tank convert` and from `llama-quantize`, all run by llama.cpp.

    python -m benchmarks.quality.gguf_files --plot docs/gguf.svg
    python -m benchmarks.quality.gguf_files granite:q4_k_m --ways theirs,ours --folder DIR

It needs `.ci/install_peers`, with llama.cpp's programs on the PATH. The texts are those of schemes.py, and
llama.cpp's importance matrix comes from the sequences that tank calibrates on. With `--folder`, figures are
kept there and not measured again. The exit status is 1 if a goal is missed.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import tank_export
from benchmarks.common.cpu_runners import LlamaCpp
from benchmarks.quality.schemes import RUN_TOKENS, reference_logits, texts
from tank_export.building.calibration import calibration_text
from tank_export.building.opening import open_model
from tank_runtime.text.tokenization.loading import tokenizer_from_files

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-360M", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
CASES = ("smollm2:q4_0", "smollm2:q4_k_m", "smollm2:q5_k_m", "granite:q4_k_m")
#: Each way to make a file has a label, a colour and a marker.
WAYS = {
    "theirs": ("llama-quantize", "#99a8b2", "o"),
    "imatrix": ("llama-quantize --imatrix", "#4d565c", "s"),
    "ours": ("tank convert", "#7fbfd4", "o"),
    "calibrated": ("tank convert --calibration", "#1f6f8b", "s"),
    "sized": ("tank convert --target-size", "#c8552b", "*"),
}
#: The KL of the first way may be at most this share of the second's.
GOALS = (
    ("ours", "theirs", 1),
    ("calibrated", "theirs", 0.6),
    ("calibrated", "imatrix", 1),
    ("sized", "ours", 1),
)
_CONVERT = (
    "import json, sys, tank_export as t; *paths, given = json.loads(sys.argv[1]); t.convert(*paths, **given)"
)


class Model:
    def __init__(self, name: str, folder: Path, samples: int, threads: int) -> None:
        self.source, self.folder, self.threads = MODELS.get(name, name), folder, threads
        folder.mkdir(parents=True, exist_ok=True)
        self.windows, text = texts(self.source)
        (folder / "calibration.txt").write_text(text, encoding="utf-8")
        self.calibration = {
            "calibration": str(folder / "calibration.txt"),
            "calibration_samples": samples,
            "calibration_length": RUN_TOKENS,
        }

    @functools.cached_property
    def expected(self) -> np.ndarray:
        if not (path := self.folder / "logits.npy").exists():
            np.save(path, np.stack(list(reference_logits(self.source, self.windows).values())))
        return np.load(path, mmap_mode="r")

    def unquantized(self) -> Path:
        path = self.folder / "f16.gguf"
        return path if path.exists() else tank_export.convert(self.source, path, gguf_type="f16")

    def importance_matrix(self) -> Path:
        if not (path := self.folder / "imatrix.gguf").exists():
            checkpoint, text = open_model(self.source), self.folder / "sequences.txt"
            sequences = calibration_text(checkpoint, self.calibration, "The benchmark").sequences
            decode = tokenizer_from_files(checkpoint.assets).backend.decode
            text.write_text("".join(map(decode, sequences)), encoding="utf-8")
            options = ["-c", len(sequences[0]), "-t", self.threads, "--no-ppl"]
            self.run("llama-imatrix", "-m", self.unquantized(), "-f", text, "-o", path, *options)
        return path

    def measure(self, mix: str, way: str, size: int) -> dict[str, float]:
        """`size` is that of the fixed mix. The times are those of the one command that writes the file."""
        file = self.folder / f"{mix}-{way}.gguf"
        if way in ("theirs", "imatrix"):
            more = ["--imatrix", self.importance_matrix()] if way == "imatrix" else []
            times = self.run("llama-quantize", *more, self.unquantized(), file, mix, self.threads)
        else:
            options = {"target_size": size} if way == "sized" else {"gguf_type": mix}
            arguments = [self.source, str(file), options | (self.calibration if way == "calibrated" else {})]
            times = self.run(sys.executable, "-c", _CONVERT, json.dumps(arguments))
        runner, divergences = LlamaCpp(file, self.threads, 1, RUN_TOKENS), []
        for logits, window in zip(self.expected, self.windows, strict=True):
            runner.clear()
            both = logits, np.stack(runner.feed([window], 0, every=True))
            p, q = (torch.tensor(each).log_softmax(1) for each in both)
            divergences.append((p.exp() * (p - q)).sum(1).mean().item())
        figures = {"bytes": file.stat().st_size, "kl": float(np.mean(divergences)), **times}
        file.unlink()
        return figures

    def run(self, *command: object) -> dict[str, float]:
        before, start, peak = os.times(), time.perf_counter(), 0
        with (self.folder / "log.txt").open("a") as log:
            environment = os.environ | {"OMP_NUM_THREADS": str(self.threads)}
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
            # The usage that `wait4` reports would include this process's own peak, from before the fork.
            while process.poll() is None:
                if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    peak = int(found[1]) * 1024
                time.sleep(0.1)
        if process.returncode:
            raise SystemExit(f"{command[0]} failed:\n{(self.folder / 'log.txt').read_text()[-2000:]}")
        return {
            "peak_bytes": peak,
            "seconds": time.perf_counter() - start,
            "cpu_seconds": sum(os.times()[2:4]) - sum(before[2:4]),
        }


def kept_figures(folder: Path) -> dict[str, dict]:
    mixes: dict[str, dict] = {}
    for path in sorted(folder.glob("*.json")):
        mix, way = path.stem.split("-")
        mixes.setdefault(mix, {})[way] = json.loads(path.read_text())
    return mixes


def plot(results: dict, picture: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tank", "font.size": 9}
    figure, axes = plt.subplots(1, len(results), figsize=(7.5, 4), layout="constrained", squeeze=False)
    lines = {}
    for axis, (model, mixes) in zip(axes[0], results.items(), strict=True):
        for way, (label, colour, marker) in WAYS.items():
            points = sorted(
                (each[way]["bytes"] / 1e6, each[way]["kl"]) for each in mixes.values() if way in each
            )
            if points:
                (lines[label],) = axis.semilogy(*np.transpose(points), marker=marker, color=colour)
        for mix, ways in mixes.items():
            top = max(ways.values(), key=lambda figures: figures["kl"])
            axis.annotate(
                mix.upper(), (top["bytes"] / 1e6, top["kl"]), (0, 6), textcoords="offset points", ha="center"
            )
        sizes = [figures["bytes"] / 1e6 for ways in mixes.values() for figures in ways.values()]
        axis.set(title=MODELS.get(model, model).split("/")[-1], xlabel="MB", ymargin=0.12)
        axis.set_xlim(0.95 * min(sizes), 1.05 * max(sizes))
        axis.yaxis.set_major_locator(plt.LogLocator(subs=(1, 2, 5)))
        axis.yaxis.set_major_formatter("{x:g}")
        axis.yaxis.set_minor_formatter("")
    axes[0][0].set_ylabel("KL from transformers in f32")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(picture, metadata={"Date": None} if picture.endswith(".svg") else None)


def misses(case: str, found: dict[str, dict[str, float]]) -> list[str]:
    missed = [
        f"{case}: {ours} has {found[ours]['kl'] / found[other]['kl']:.2f} of the KL of {other} (goal {share})"
        for ours, other, share in GOALS
        if {ours, other} <= found.keys() and found[ours]["kl"] > share * found[other]["kl"]
    ]
    # SmolLM2's rows are too short for K-quants, so its Q4_K_M is mostly of other types.
    if case == "granite:q4_k_m" and {"ours", "theirs"} <= found.keys():
        ratio = found["ours"]["seconds"] / found["theirs"]["seconds"]
        missed += [f"{case}: takes {ratio:.2f} times as long as llama-quantize (goal 1.5)"] * (ratio > 1.5)
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="MODEL:MIX", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--ways", default=",".join(WAYS), help="sized takes the size of ours")
    parser.add_argument("--samples", type=int, default=16, help="sequences of 512 tokens to calibrate on")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--plot", metavar="FILE", help="draw all the figures in the folder")
    args, missed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        root = args.folder or Path(scratch)
        for case in args.cases or CASES:
            name, _, mix = case.rpartition(":")
            model = Model(name, root / name.replace("/", "--"), args.samples, args.threads)
            found = kept_figures(model.folder).get(mix, {})
            for way in args.ways.split(","):
                if way not in found:
                    found[way] = model.measure(mix, way, found.get("ours", {}).get("bytes"))
                    (model.folder / f"{mix}-{way}.json").write_text(json.dumps(found[way]))
                each = found[way]
                times = f"{each['seconds']:5.0f} s, {each['cpu_seconds']:5.0f} s of CPU"
                times += f", {each['peak_bytes'] / 1e9:.2f} GB of memory"
                print(
                    f"{case:16} {way:10} {each['bytes'] / 1e6:6.1f} MB, KL {each['kl']:.4f}, {times}",
                    flush=True,
                )
            missed += misses(case, found)
        if args.plot:
            plot(
                {folder.name: kept_figures(folder) for folder in sorted(root.iterdir(), reverse=True)},
                args.plot,
            )
    print(*missed, sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
