"""What HTTP costs against the engine alone, and what the prefix cache saves.

    python -m benchmarks.serving.overhead BUNDLE

Both sides get the same random prompts, in alternating rounds, and must give the same tokens. The client runs
on the same machine, so its work counts as the server's. Figures are medians. On a CPU, the targets are an
HTTP cost under 10%, and a first token 10 times sooner when a 2,000-token prefix is repeated.

Give a bundle that does not round its activations, such as `--quant fp8-weight`. With fp8 activations, two
correct runs sooner or later choose tokens further apart than the check allows.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tank_runtime
from benchmarks.common import served
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.model import Model, language_model

GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
SUFFIX_TOKENS = 8


def over_http(port: int, prompts: list[list[int]], tokens: int, stream: bool) -> list[list[int]]:
    def ask(prompt: list[int]) -> list[int]:
        with served.connect(port) as connection:
            served.send(connection, GREEDY | {"prompt": prompt, "max_tokens": tokens, "stream": stream})
            return served.token_ids(served.objects(connection.getresponse()))

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(ask, prompts))


def check(model: Model, prompt: list[int], reply: list[int], wanted: list[int]) -> None:
    """Steps are cut differently on the two sides, so a near tie may go the other way, and nothing else."""
    if len(reply) != len(wanted):
        sys.exit(f"A reply has {len(reply)} tokens, not {len(wanted)}.")
    if reply != wanted:
        logits = model.logits(prompt + reply[:-1])[len(prompt) - 1 :]
        gaps = (logits.max(-1) - logits[range(len(reply)), reply]) / logits.std(-1)
        if not gaps.max() <= 0.25:
            sys.exit(f"The server's tokens {reply} are not the engine's {wanted}.")


def http_cost(model: Model, port: int, rounds: list[list[list[int]]], tokens: int, stream: bool) -> None:
    alone, http = [], []
    for prompts in rounds:
        start = time.perf_counter()
        completions = model.generate(prompts, tokens, ignore_eos=True)
        middle = time.perf_counter()
        replies = over_http(port, prompts, tokens, stream)
        alone.append(middle - start)
        http.append(time.perf_counter() - middle)
        for prompt, reply, completion in zip(prompts, replies, completions, strict=True):
            check(model, prompt, reply, completion.token_ids)
    clients = len(rounds[0])
    cost = statistics.median(with_ / without - 1 for without, with_ in zip(alone[1:], http[1:], strict=True))
    rates = [clients * tokens / statistics.median(seconds[1:]) for seconds in (alone, http)]
    print(
        f"{clients:3} at once, {'streamed' if stream else 'whole':8}  engine {rates[0]:8.1f} tokens/s  "
        f"HTTP {rates[1]:8.1f} tokens/s  cost {cost:6.1%}",
        flush=True,
    )


def prefix_gain(model: Model, port: int, prefixes: list[list[int]], suffixes: list[list[int]]) -> None:
    seconds: tuple[list[float], list[float]] = ([], [])
    for prefix in prefixes:
        for repeated, suffix in enumerate(suffixes):
            with served.connect(port) as connection:
                start = time.perf_counter()
                served.send(connection, GREEDY | {"prompt": prefix + suffix, "max_tokens": 1})
                (reply,) = served.objects(connection.getresponse())
                seconds[repeated].append(time.perf_counter() - start)
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            if cached != repeated * (len(prefix) - len(prefix) % model.page_size):
                sys.exit(f"The prefix cache supplied {cached} tokens.")
        (uncached,) = model.generate([prefix + suffixes[1]], 1)
        check(model, prefix + suffixes[1], served.token_ids([reply]), uncached.token_ids)
    new, again = map(statistics.median, seconds)
    print(
        f"First token after a {len(prefixes[0]):,}-token prefix: new {new * 1e3:.0f} ms, "
        f"repeated {again * 1e3:.0f} ms, {new / again:.1f} times sooner"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--prefix-tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=8, help="after one that warms up")
    args = parser.parse_args()

    config = language_model(args.bundle, read_manifest(args.bundle))
    pages = 2 + max(
        max(args.clients) * (config.pages_for(args.prompt_tokens + args.output_tokens) + 1),
        config.pages_for(args.prefix_tokens + 2 * SUFFIX_TOKENS) + 1,
    )
    model, random = tank_runtime.load(args.bundle, pages), np.random.default_rng(0)

    def draw(*shape: int) -> list:
        return random.integers(model.vocab_size, size=shape).tolist()

    with served.serving(args.bundle, "--kv-pages", pages) as port:
        for clients in args.clients:
            for stream in (False, True):
                http_cost(
                    model,
                    port,
                    draw(1 + args.rounds, clients, args.prompt_tokens),
                    args.output_tokens,
                    stream,
                )
        prefix_gain(model, port, draw(args.rounds, args.prefix_tokens), draw(2, SUFFIX_TOKENS))


if __name__ == "__main__":
    main()
