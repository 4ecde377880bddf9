"""Speculation against plain decoding on this CPU, with real SmolLM2 weights.

    python -m benchmarks.cpu.speculation [--quant int8] [--rounds 3]

Rounds are interleaved, and each ratio is their median. It is of the time from the first token to the last,
with the prefix cache off. Greedy replies must be the same with and without, or else differ only at a near
tie, which throughput.py's measure allows.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time

import tank_runtime
from benchmarks.serving import throughput
from tank_runtime.engine import Request

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
TEXT = (
    "The ferry left the harbour at seven, an hour before the market opened. Most of its passengers were "
    "growers from the outer islands, who had slept on board beside their crates of pears and late tomatoes. "
    "The captain kept close to the southern shore, where the current was weaker, and sounded the horn twice "
    "at each bend. By the time the town came into view the fog had lifted, and the first carts were already "
    "waiting on the quay. Nobody hurried, since the auction never began until the church bell had rung nine."
)
CODE = """def total_price(items, tax_rate, discount=0):
    subtotal = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("quantity must not be negative")
        subtotal += item.price * item.quantity
    subtotal -= subtotal * discount
    tax = subtotal * tax_rate
    return round(subtotal + tax, 2)
"""
TOPICS = ("a lighthouse", "the first day of school", "a lost dog", "a night train")
STORIES = [f"Write a story about {topic}." for topic in TOPICS]
MANY = [f"{story} Give it {count} characters." for story in STORIES for count in range(2, 10)]
#: The model, the proposer, the messages, whether they run together, and the goal.
CASES = {
    "copying": (SMALL, "ngram", [f"Repeat this text exactly, word for word:\n\n{TEXT}"], False, 1.8),
    "editing": (SMALL, "ngram", [f"Rename subtotal to amount:\n\n```python\n{CODE}```"], False, 1.7),
    "prose": (SMALL, "ngram", STORIES, False, 0.97),
    "batch of 32": (SMALL, "ngram", MANY, True, 0.97),
    "360M with the 135M, prose": (LARGE, SMALL, STORIES[:2], False, 0.97),
    "360M with the 135M, code": (LARGE, SMALL, ["Write merge sort in Python."], False, 0.97),
}


def run(model: tank_runtime.Model, batches: list[list[list[int]]]) -> tuple[float, list[list[int]]]:
    """Tokens a second, and the replies."""
    engine, seconds, tokens, replies = model.engine, 0.0, 0, []
    for prompts in batches:
        engine.add(*(generations := [engine.prepare(Request(prompt, 160)) for prompt in prompts]))
        engine.run_until(lambda generations=generations: all(each.logprobs for each in generations))
        start, before = time.perf_counter(), engine.generated_tokens
        engine.run_until(lambda: not engine.busy)
        seconds, tokens = seconds + time.perf_counter() - start, tokens + engine.generated_tokens - before
        replies += [each.token_ids for each in generations]
    return tokens / seconds, replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quant", default="int8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    args = parser.parse_args()
    head = "int8" if args.quant.startswith("int") else "fp8"
    options = {"quant": args.quant, "head_quant": head, "prefix_cache": False, "kv_pages": 400}
    for name, (source, speculate, messages, together, goal) in CASES.items():
        if args.only not in name:
            continue
        plain, fast = (tank_runtime.load(source, speculate=each, **options) for each in (None, speculate))
        prompts = [plain.tokenizer.encode_chat([{"role": "user", "content": text}]) for text in messages]
        batches, rates = [prompts] if together else [[prompt] for prompt in prompts], []
        for _ in range(args.rounds):
            (before, wanted), (after, replies) = run(plain, batches), run(fast, batches)
            differing = [
                (p, have) for p, have, want in zip(prompts, replies, wanted, strict=True) if have != want
            ]
            if any(throughput.token_error(plain, *pair) > 0.01 for pair in differing):
                sys.exit(f"{name}: a reply is wrong.")
            rates.append((after / before, before))
        ratio, rate = map(statistics.median, zip(*rates, strict=True))
        spread = f"{min(rates)[0]:.2f} to {max(rates)[0]:.2f}"
        print(
            f"{name}: {ratio:.2f} times {rate:.1f} tokens/s ({spread}; goal {goal}), "
            f"{1 + fast.engine.speculation.counts.accepted_per_step:.2f} tokens a step, "
            f"{len(differing)} replies differ",
            flush=True,
        )


if __name__ == "__main__":
    main()
