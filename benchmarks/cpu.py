"""Times a model on this CPU beside llama.cpp with Q8_0: the same threads, interleaved in one run.

    pip install llama-cpp-python    # compiles llama.cpp for this CPU
    python benchmarks/cpu.py HuggingFaceTB/SmolLM2-135M-Instruct FOLDER [--quant fp8 fp8-weight]

FOLDER keeps the bundles and the GGUF file between runs. A figure is the median of the rounds, and a ratio
is the median of the rounds' ratios.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np

#: Sequences, the tokens before the timed part, timed steps (0 times the prompt), and the ratio to reach.
CASES = {
    "decode, batch 1": (1, 16, 32, 1.1),
    "prefill, 512 tokens": (1, 512, 0, 1.2),
    "decode, batch 8": (8, 16, 12, 1.0),
    "decode at context 2,048": (1, 2048, 16, 1.0),
}
POSITIONS = 2560
Step = Callable[[], object]


class LlamaCpp:
    def __init__(self, path: Path, threads: int, sequences: int, positions: int) -> None:
        import llama_cpp as api

        self.api, self.silence = api, api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self.silence, None)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = sequences * positions, sequences
        settings.n_threads = settings.n_threads_batch = threads
        self.context, self.batch = (
            api.llama_init_from_model(model, settings),
            api.llama_batch_init(2048, 0, 1),
        )
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def feed(self, runs: list[list[int]], start: int) -> list[np.ndarray]:
        """Each sequence's last logits."""
        batch, ends = self.batch, np.cumsum([len(run) for run in runs]) - 1
        rows = [(s, start + i, token) for s, run in enumerate(runs) for i, token in enumerate(run)]
        for i, row in enumerate(rows):
            batch.seq_id[i][0], batch.pos[i], batch.token[i] = row
            batch.n_seq_id[i], batch.logits[i] = 1, row[1] == start + len(runs[0]) - 1
        batch.n_tokens = len(rows)
        if self.api.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        pointers = (self.api.llama_get_logits_ith(self.context, int(end)) for end in ends)
        return [np.ctypeslib.as_array(pointer, (self.vocab_size,)) for pointer in pointers]

    def clear(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)

    @contextlib.contextmanager
    def started(self, prompts: list[list[int]]) -> Iterator[Step]:
        self.clear()
        tokens, position = [[int(row.argmax())] for row in self.feed(prompts, 0)], len(prompts[0])

        def step() -> None:
            nonlocal tokens, position
            tokens, position = [[int(row.argmax())] for row in self.feed(tokens, position)], position + 1

        yield step


class Tank:
    def __init__(self, bundle: Path, threads: int) -> None:
        import tank_runtime

        self.model = tank_runtime.load(bundle, POSITIONS // 32 + 1, threads=threads, prefix_cache=False)

    @contextlib.contextmanager
    def started(self, prompts: list[list[int]]) -> Iterator[Step]:
        from tank_runtime.engine import Request

        engine = self.model.engine
        generations = [engine.prepare(Request(prompt, None, ignore_eos=True)) for prompt in prompts]
        engine.add(*generations)
        engine.run_until(lambda: all(each.logprobs for each in generations))
        yield engine.step
        engine.abort(*generations)


def seconds(work: Step, count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count):
        work()
    return time.perf_counter() - start


def rates(runners: dict[str, Tank | LlamaCpp], case: str, rounds: int) -> dict[str, list[float]]:
    batch, length, steps, _ = CASES[case]
    prompts, found = (
        np.random.default_rng(0).integers(1000, size=(batch, length)).tolist(),
        {n: [] for n in runners},
    )
    with contextlib.ExitStack() as stack:
        started = {name: stack.enter_context(r.started(prompts)) for name, r in runners.items() if steps}
        for _ in range(1 + rounds):
            for name, runner in runners.items():
                if steps:
                    found[name].append(batch * steps / seconds(started[name], steps))
                else:
                    start = time.perf_counter()
                    with runner.started(prompts):
                        found[name].append(length / (time.perf_counter() - start))
    return {name: values[1:] for name, values in found.items()}


def read_bandwidth(threads: int) -> float:
    """Bytes a second that these threads read: the best of a plain scan and of one with four streams."""
    blocks = [np.ones((4, 2**25), np.float32) for _ in range(threads)]
    scans = (
        lambda b: b.max(),
        lambda b: np.einsum("i,i->", b[:2].ravel(), b[2:].ravel()),
        lambda b: np.einsum("i,i,i,i->", *b),
    )
    with ThreadPoolExecutor(threads) as pool:
        best = min(seconds(lambda scan=scan: list(pool.map(scan, blocks))) for scan in scans * 2)
    return threads * blocks[0].nbytes / best


def python_share(tank: Tank) -> float:
    """Of a decode step, the time outside IREE's submission and wait."""
    program, inside = tank.model._session._program, []

    def timed(name: str) -> object:
        call = getattr(program, name)
        return mock.patch.object(program, name, lambda *args: inside.append(seconds(lambda: call(*args))))

    with tank.started([[1, 2, 3]]) as step:
        step()
        with timed("submit"), timed("wait"):
            total = seconds(step, 50)
    return 1 - sum(inside) / total


def peak_megabytes(path: Path, threads: int) -> float:
    """Of a new Python process that reads 512 tokens and generates 32."""
    done = subprocess.run(
        [sys.executable, __file__, "--peak", path, str(threads)], capture_output=True, check=True
    )
    return float(done.stdout)


def report_peak(path: Path, threads: int) -> None:
    runner = Tank(path, threads) if path.is_dir() else LlamaCpp(path, threads, 1, 768)
    with runner.started([list(range(512))]) as step:
        seconds(step, 32)
    print(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6)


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
            "keep" if name == "keep" else "fp8",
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
    parser.add_argument("--quant", nargs="+", default=["fp8", "fp8-weight"])
    parser.add_argument("--threads", type=int, default=cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    paths = prepare(args.source, args.folder, args.quant)
    tanks = {scheme: Tank(paths[scheme], args.threads) for scheme in args.quant}
    llamas = {n: LlamaCpp(paths["llama.cpp"], args.threads, n, POSITIONS if n == 1 else 256) for n in (1, 8)}
    print("llama.cpp:", llamas[1].api.llama_print_system_info().decode())

    for scheme, tank in tanks.items():
        tokens = tank.model.tokenizer.encode(topics["specialnames"])[:48]
        llamas[1].clear()
        theirs = np.array(
            [llamas[1].feed([[token]], i)[0].copy() for i, token in enumerate(tokens)], np.float64
        )
        p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (theirs, tank.model.logits(tokens)))
        divergence = (np.exp(p) * (p - q)).sum(-1).mean()
        print(
            f"{scheme}: KL from llama.cpp {divergence:.3f}; Python takes {python_share(tank):.1%} of a token"
        )
        if not divergence < 0.15:
            sys.exit("The two do not compute the same model.")

    bandwidth = read_bandwidth(args.threads)
    print(f"{args.threads} threads read {bandwidth / 1e9:.1f} GB/s")
    for case, (batch, *_, goal) in CASES.items():
        found = rates(tanks | {"llama.cpp": llamas[batch]}, case, args.rounds)
        line = f"{case} (goal {goal}): llama.cpp {statistics.median(found['llama.cpp']):.1f} tokens/s"
        for scheme, tank in tanks.items():
            rate, ratio = (
                statistics.median(found[scheme]),
                np.median(np.divide(found[scheme], found["llama.cpp"])),
            )
            line += f"; {scheme} {rate:.1f}, ratio {ratio:.2f}"
            if case == "decode, batch 1":
                line += (
                    f", {rate * weight_bytes_per_step(tank.model.manifest) / bandwidth:.0%} of the bandwidth"
                )
        print(line, flush=True)
    peaks = {name: peak_megabytes(path, args.threads) for name, path in paths.items()}
    shown = (f"{name} {peak:.0f} MB, ratio {peak / peaks['llama.cpp']:.2f}" for name, peak in peaks.items())
    print("peak memory (goal: at most 1.25):", "; ".join(shown))


if __name__ == "__main__":
    report_peak(Path(sys.argv[2]), int(sys.argv[3])) if sys.argv[1:2] == ["--peak"] else main()
