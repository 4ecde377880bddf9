"""tank and llama.cpp behind one interface, and what the CPU benchmarks measure with it."""

from __future__ import annotations

import contextlib
import ctypes
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

POSITIONS = 2560
Step = Callable[[], object]


class Runner(Protocol):
    def started(self, prompts: list[list[int]]) -> contextlib.AbstractContextManager[Step]:
        """Reads the prompts, and gives what makes each one's next token."""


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

    def features(self) -> str:
        """Ends the benchmark if this build leaves the CPU's vectors unused, as conda-forge's does."""
        features = self.api.llama_print_system_info().decode()
        if "AVX2 = 1" not in features and "DOTPROD = 1" not in features:
            sys.exit("This llama.cpp is no baseline. Compile one for this CPU: pip install llama-cpp-python")
        return features

    def feed(self, runs: list[list[int]], start: int, every: bool = False) -> list[np.ndarray]:
        """The logits of each sequence's last token, or of `every` token."""
        batch, ends = self.batch, np.cumsum([len(run) for run in runs]) - 1
        ends = range(ends[-1] + 1) if every else ends
        rows = [(s, start + i, token) for s, run in enumerate(runs) for i, token in enumerate(run)]
        for i, row in enumerate(rows):
            batch.seq_id[i][0], batch.pos[i], batch.token[i] = row
            batch.n_seq_id[i], batch.logits[i] = 1, every or row[1] == start + len(runs[0]) - 1
        batch.n_tokens = len(rows)
        if self.api.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        pointers = (self.api.llama_get_logits_ith(self.context, int(end)) for end in ends)
        return [np.ctypeslib.as_array(pointer, (self.vocab_size,)) for pointer in pointers]

    def logits(self, tokens: list[int]) -> np.ndarray:
        self.clear()
        return np.array(self.feed([tokens], 0, every=True), np.float64)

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
    def __init__(self, bundle: Path, threads: int, positions: int = POSITIONS) -> None:
        import tank_runtime
        from tank_runtime.bundle.folder import read_manifest

        pages = read_manifest(bundle).model.pages_for(positions) + 1
        self.model = tank_runtime.load(bundle, pages, threads=threads, prefix_cache=False)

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


def rates(
    runners: dict[str, Runner],
    work: tuple[int, int, int],
    rounds: int,
    text: list[int] | None = None,
) -> dict[str, list[float]]:
    """`work` is the sequences, the tokens before the timed part, and the timed steps; 0 times the prompt."""
    batch, length, steps = work
    prompts = np.random.default_rng(0).integers(1000, size=(batch, length)).tolist()
    prompts, found = [text[:length]] * batch if text else prompts, {name: [] for name in runners}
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


def ratio(found: dict[str, list[float]], name: str, baseline: str) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = np.divide(found[name], found[baseline])
    return f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


def divergence(theirs: np.ndarray, ours: np.ndarray) -> float:
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (theirs, ours))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def quantized_by_llama_cpp(source: Path, kind: str) -> Path:
    """A file of a type such as Q4_K_M beside `source`, unless it is there already."""
    import llama_cpp as api

    if not (path := source.with_name(f"{kind}.gguf")).exists():
        settings, silence = api.llama_model_quantize_default_params(), api.llama_log_callback(lambda *_: None)
        settings.ftype, partial = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}"), path.with_suffix(".part")
        api.llama_log_set(silence, None)
        if api.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(settings)):
            sys.exit(f"llama.cpp could not write {path}.")
        partial.rename(path)
    return path


def peak_megabytes(path: Path, threads: int) -> float:
    """Of a new Python process that reads 512 tokens and generates 32."""
    done = subprocess.run([sys.executable, __file__, path, str(threads)], capture_output=True, check=True)
    return float(done.stdout)


def report_peak(path: Path, threads: int) -> None:
    runner = Tank(path, threads, 768) if path.is_dir() else LlamaCpp(path, threads, 1, 768)
    with runner.started([list(range(512))]) as step:
        seconds(step, 32)
    print(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6)


if __name__ == "__main__":
    report_peak(Path(sys.argv[1]), int(sys.argv[2]))
