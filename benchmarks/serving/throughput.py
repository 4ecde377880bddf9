"""Output tokens per second from the engine, for many distinct requests that arrive together.

    python -m benchmarks.serving.throughput BUNDLE [--random-weights] [--requests 256] [--rounds 2]

The time runs from the first request to the last token, prompts included. The first round also records the
commands of each new step shape. The target, for Llama 3.1 8B in fp8 with an fp8 cache on an H100, is 15,000.

A small run is checked first, and every timed round afterwards: some replies are scored alone, in one pass
with a cache of their own. Their tokens must be that pass's best or nearly so, and have its log-probabilities.
Both errors are means, in standard deviations of the logits; a token picked at random is 3 to 5 from the best.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import tank_runtime
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.engine import Generation, Request
from tank_runtime.model import Model, language_model

#: Batched and single rows round fp8 activations differently, so correct replies do not score 0.
TOLERANCE = 0.25


def token_error(model: Model, prompt: list[int], reply: list[int]) -> float:
    """How far the reply's tokens are from the best of one pass."""
    logits = model.logits([*prompt, *reply[:-1]])[len(prompt) - 1 :]
    return float(((logits.max(-1) - logits[np.arange(len(reply)), reply]) / logits.std(-1)).mean())


def errors(model: Model, generation: Generation) -> tuple[float, float]:
    """That, and how far its log-probabilities are from those of the pass."""
    logits = model.logits(generation.tokens[:-1])[generation.prompt_length - 1 :]
    shifted = logits - logits.max(-1, keepdims=True)
    logprobs = shifted[np.arange(len(logits)), generation.token_ids] - np.log(np.exp(shifted).sum(-1))
    distance = float((abs(logprobs - generation.logprobs) / logits.std(-1)).mean())
    return token_error(model, generation.tokens[: generation.prompt_length], generation.token_ids), distance


def check(model: Model, generations: list[Generation], output_tokens: int) -> None:
    for generation in generations:
        if generation.error or len(generation.token_ids) != output_tokens:
            sys.exit(f"A request ended after {len(generation.token_ids)} tokens: {generation.error}")
    if model.engine.scheduler.pool.used:
        sys.exit(f"{model.engine.scheduler.pool.used} pages were not freed.")
    token, logprob = np.max(
        [errors(model, generation) for generation in (generations[0], generations[-1])], 0
    )
    distinct = len({tuple(generation.token_ids) for generation in generations})
    print(f"  token error {token:.3f}, log-probability error {logprob:.3f}, {distinct} distinct replies")
    if not (token <= TOLERANCE and logprob <= TOLERANCE):
        sys.exit(f"The replies are wrong: an error is above {TOLERANCE}.")


def run(model: Model, prompts: list[list[int]], output_tokens: int) -> tuple[list[Generation], float]:
    engine, start = model.engine, time.perf_counter()
    generations = [engine.prepare(Request(prompt, output_tokens, ignore_eos=True)) for prompt in prompts]
    engine.add(*generations)
    reading, decoding = [], []
    while engine.busy:
        steps, before = decoding if generations[-1].logprobs else reading, time.perf_counter()
        engine.step()
        steps.append(time.perf_counter() - before)
    seconds = time.perf_counter() - start
    for name, steps in (("with prompts", reading), ("decoding only", decoding)):
        if steps:
            print(f"  {len(steps)} steps {name}: {sum(steps):.2f} s, median {np.median(steps) * 1e3:.2f} ms")
    return generations, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--output-tokens", type=int, default=1000)
    parser.add_argument("--max-batch", type=int, default=256)
    parser.add_argument("--step-tokens", type=int, help="the most tokens in a step (default: the engine's)")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--random-weights", action="store_true")
    args = parser.parse_args()

    config = language_model(args.bundle, read_manifest(args.bundle))
    pages = config.pages_for(args.prompt_tokens + args.output_tokens) + 1
    model = tank_runtime.load(
        args.bundle,
        1 + min(args.requests, args.max_batch) * pages,
        max_batch=args.max_batch,
        random_weights=0 if args.random_weights else None,
    )
    scheduler, random = model.engine.scheduler, np.random.default_rng(0)
    scheduler.step_tokens = max(args.step_tokens or scheduler.step_tokens, args.max_batch)

    def prompts(count: int) -> list[list[int]]:
        return random.integers(model.vocab_size, size=(count, args.prompt_tokens)).tolist()

    # The checks need larger buffers than a step. Growing them later would drop the recorded commands.
    model.logits([0] * (args.prompt_tokens + args.output_tokens - 1))
    print("Small run")
    few = min(args.output_tokens, 32)
    check(model, run(model, prompts(min(args.requests, 4)), few)[0], few)
    for round_ in range(1, args.rounds + 1):
        print(
            f"Round {round_}: {args.requests} requests, {args.prompt_tokens} in and {args.output_tokens} out"
        )
        generations, seconds = run(model, prompts(args.requests), args.output_tokens)
        check(model, generations, args.output_tokens)
        print(
            f"  {scheduler.cached_tokens} tokens from the prefix cache, {scheduler.preemptions} preemptions"
        )
        print(
            f"  {args.requests * args.output_tokens / seconds:,.0f} output tokens/s in {seconds:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
