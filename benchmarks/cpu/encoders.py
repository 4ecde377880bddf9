"""A small encoder's build time, and its speed beside ONNX Runtime on the same cores.

    pip install onnxruntime
    python -m benchmarks.cpu.encoders --threads 2

Both get texts, use the same tokenizer and compute in f32. ONNX Runtime has all its graph optimizations, gets
texts sorted by length, and is reported at the best of three batch sizes. It exits with 1 if tank is slower on
any workload, or if the build takes 30 s of CPU time.
"""

from __future__ import annotations

import argparse
import functools
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download

import tank_runtime

MODEL, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BUILT, MOST_BUILD_SECONDS = "intfloat/e5-small-v2", 30
#: Each has so many texts, of so many words, and says whether they come one call at a time.
WORKLOADS = {"queries": (32, 4, 14, True), "sentences": (128, 5, 35, False), "passages": (16, 80, 190, False)}


def build(source, bundle, cache):
    """Returns the CPU time of a first build, with no kernel in the cache."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "tank_runtime", "build", source, "-o", bundle, "--target", "cpu"]
    subprocess.run(command, check=True, env=os.environ | {"TANK_KERNEL_CACHE": str(cache)})
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


class Onnx:
    def __init__(self, bundle, threads, longest):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(hf_hub_download(ONNX, "onnx/model.onnx"), options)
        self.tokenizer = tokenizers.Tokenizer.from_file(str(bundle / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(longest)

    def embed(self, texts, batch_size):
        rows = [each.ids for each in self.tokenizer.encode_batch_fast(texts)]
        order, vectors = sorted(range(len(rows)), key=lambda i: -len(rows[i])), [None] * len(rows)
        for start in range(0, len(rows), batch_size):
            batch = order[start : start + batch_size]
            ids = np.array([rows[i] + [0] * (len(rows[batch[0]]) - len(rows[i])) for i in batch])
            mask = (ids > 0).astype(np.int64)
            given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            sums = np.einsum("btw,bt->bw", self.session.run(None, given)[0], mask.astype(np.float32))
            for i, row in zip(batch, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True):
                vectors[i] = row
        return np.array(vectors)


def compare(bundle, threads, rounds, clock):
    """Prints tokens a second, and returns whether tank was at least as fast on all workloads."""
    encoder, rng, passed = tank_runtime.load(bundle, threads=threads), random.Random(0), True
    onnx = Onnx(bundle, threads, encoder.max_seq_len)
    words = (Path(__file__).parents[2] / "README.md").read_text().split()
    words = [word for word in words if word.isalpha()]
    for name, (count, least, most, singly) in WORKLOADS.items():
        texts = [" ".join(rng.choices(words, k=rng.randint(least, most))) for _ in range(count)]
        calls = [[text] for text in texts] if singly else [texts]
        tokens = sum(map(len, onnx.tokenizer.encode_batch_fast(texts)))
        runners = {"tank": encoder.embed}
        runners |= {
            f"{size}": functools.partial(onnx.embed, batch_size=size)
            for size in (1, 8, 32)[: 1 if singly else 3]
        }
        wanted, speeds = onnx.embed(texts, 8), {key: [] for key in runners}
        for embed in runners.values():
            np.testing.assert_allclose(np.concatenate([embed(call) for call in calls]), wanted, atol=1e-5)
        for _ in range(rounds):
            for key, embed in runners.items():
                time.sleep(0.1)  # The other's threads spin for a while after their work.
                start = clock()
                for call in calls:
                    embed(call)
                speeds[key].append(tokens / (clock() - start))
        ours = speeds.pop("tank")
        size, theirs = max(speeds.items(), key=lambda each: statistics.median(each[1]))
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(
            f"{name}: {tokens} tokens; tank {min(ours):,.0f} to {max(ours):,.0f} a second, ONNX Runtime "
            f"{min(theirs):,.0f} to {max(theirs):,.0f} in batches of {size}; medians' ratio {ratio:.2f}"
        )
        passed &= ratio >= 1
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--bundle", type=Path, help=f"one of {MODEL}; no build is then timed")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args, passed = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.bundle is None:
            seconds = build(BUILT, folder / "built", folder / "cache")
            print(f"{BUILT} builds in {seconds:.0f} s of CPU time")
            passed = seconds < MOST_BUILD_SECONDS
            build(MODEL, folder / "bundle", folder / "cache")
        clock = time.process_time if args.cpu_time else time.perf_counter
        passed &= compare(args.bundle or folder / "bundle", args.threads, args.rounds, clock)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
