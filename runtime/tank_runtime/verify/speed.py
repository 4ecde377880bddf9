"""Times the engine on random prompts, with every token reaching Python."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..bundle.manifest import LanguageModel, Manifest
from ..engine import Engine, Generation, Request
from ..errors import OptionError
from ..model import Model


@dataclass(frozen=True)
class Workload:
    batch: int
    prompt_tokens: int
    decode_tokens: int

    def pages(self, model: LanguageModel, step_tokens: int) -> int:
        """The size of a pool in which nothing waits or is preempted."""
        # The first sequences decode while the last prompts are still being read.
        early = (
            self.batch * self.prompt_tokens // max(step_tokens - self.batch, 1) + 1 if self.batch > 1 else 0
        )
        longest = self.prompt_tokens + self.decode_tokens + 1 + early
        if longest > model.max_seq_len:
            raise OptionError(
                f"This run needs {longest:,} tokens, and the bundle's context holds {model.max_seq_len:,}. "
                "Lower --prompt-tokens or --decode-tokens, or build with a larger --max-seq-len."
            )
        return 1 + self.batch * (model.pages_for(longest) + 1)


def weight_bytes_per_step(manifest: Manifest, rows: int = 1) -> int:
    """A step reads every parameter once, except an embedding table that is not also the output matrix.

    Of the experts it reads those that `rows` would choose at random.
    """
    tied = not any(name.startswith("output.") for name in manifest.parameters)
    share = 1 - (1 - manifest.model.chosen_share) ** rows if manifest.model else 1
    return sum(
        round(parameter.nbytes * (share if "_exps." in name else 1))
        for name, parameter in manifest.parameters.items()
        if (tied or not name.startswith("token_embd.")) and not name.startswith("token_embd_per_layer.")
    )


def cache_bytes_read(model: LanguageModel, length: int) -> int:
    """What the step for a sequence's `length`th position reads. A windowed layer counts as an average one."""
    layers, unseen = len(model.cached_layers), model.windowed_layers * max(0, length - model.window)
    states = sum(pool.page_bytes for pool in model.pools if pool.kind == "recurrent")
    return states + (layers * length - unseen) * (model.page_bytes - states) // (layers * model.page_size)


def measure_speed(
    model: Model, work: Workload, repeats: int, seed: int, advance: Callable[[], object]
) -> dict[str, float]:
    """The medians of `repeats` rounds, after one that warms up. Logits that are not finite are an error."""
    random, rounds = np.random.default_rng(seed), []
    for _ in range(1 + repeats):
        first, second = random.integers(model.vocab_size, size=(2, work.batch, work.prompt_tokens)).tolist()
        rounds.append(_time_prefill(model.engine, first) | _time_decode(model, second, work.decode_tokens))
        advance()
    return {name: statistics.median(figures[name] for figures in rounds[1:]) for name in rounds[0]}


def _time_prefill(engine: Engine, prompts: list[list[int]]) -> dict[str, float]:
    start = time.perf_counter()
    with _started(engine, prompts, max_tokens=1):
        seconds = time.perf_counter() - start
    return {"prefill_tokens_per_s": sum(map(len, prompts)) / seconds, "prefill_ms": seconds * 1e3}


def _time_decode(model: Model, prompts: list[list[int]], wanted: int) -> dict[str, float]:
    engine = model.engine
    with _started(engine, prompts, max_tokens=None) as generations:
        before = [len(generation.tokens) for generation in generations]
        start = time.perf_counter()
        steps = tokens = 0
        while tokens < wanted * len(prompts) and engine.busy:
            engine.step()
            steps, tokens = steps + 1, sum(len(each.tokens) for each in generations) - sum(before)
        seconds = time.perf_counter() - start
    assert model.manifest.model is not None
    read = steps * weight_bytes_per_step(model.manifest, len(prompts))
    read += sum(cache_bytes_read(model.manifest.model, length + i) for length in before for i in range(steps))
    return {
        "decode_tokens_per_s": tokens / seconds,
        "decode_step_ms": seconds / steps * 1e3,
        "decode_gb_per_s": read / seconds / 1e9,
    } | ({"accepted_tokens_per_step": tokens / len(prompts) / steps - 1} if engine.speculation.counts else {})


@contextlib.contextmanager
def _started(engine: Engine, prompts: list[list[int]], max_tokens: int | None) -> Iterator[list[Generation]]:
    """Runs until every prompt has its first token. Afterwards ends them, and raises any one's error."""
    generations = [engine.prepare(Request(prompt, max_tokens, ignore_eos=True)) for prompt in prompts]
    engine.add(*generations)
    try:
        engine.run_until(lambda: all(each.logprobs or each.error for each in generations))
        yield generations
    finally:
        engine.abort(*generations)
    engine.run_until(lambda: not engine.busy)
    for generation in generations:
        if generation.error:
            raise generation.error
