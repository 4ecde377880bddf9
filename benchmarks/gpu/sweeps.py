"""Times a step at each batch size, prompt length and sampling option, to show cliffs between them.

    python -m benchmarks.gpu.sweeps BUNDLE --preset llama-3.1-8b [--json results.json]

The bundle is the preset's, with seeded weights. It is checked against the eager model first. The goals are
for Llama 3.1 8B in fp8 with an fp8 cache on an H100.
"""

from __future__ import annotations

import argparse
import gc
import json
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch

import tank_runtime
from benchmarks.common.steps import RANDOM, prefill_time, start, step_time
from benchmarks.quality import agreement
from tank_runtime.device.batch import TOP_LOGPROB
from tank_runtime.model import Model
from tank_runtime.text.grammars.matcher import Grammars, Matcher
from tank_runtime.text.grammars.structures import json_rule
from tank_runtime.text.tokenization.spelling import BYTE_OF

PAGES = 12000
#: With the goal in ms, where there is one.
BATCHES = {
    1: 3.33,
    2: 3.5,
    4: None,
    8: 3.9,
    16: None,
    24: None,
    32: None,
    64: None,
    96: None,
    128: 8.5,
    256: 13,
}
PROMPTS = {32: None, 72: None, 128: 6, 200: None, 300: None, 512: None, 600: None, 1024: None, 2048: 28}
OPTIONS = {
    "top-p": {"temperature": 0.8, "top_p": 0.95},
    "frequency penalty": {"frequency_penalty": 0.5},
    "repetition penalty": {"repetition_penalty": 1.1},
    "5 logprobs": {"logprobs": 5},
}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def grammar(model: Model) -> Matcher:
    """A preset has no tokenizer, so this makes one of its size: bytes, and then words of seeded letters."""
    letters = RANDOM.choice(list("abcdefghijklmnopqrstuvwxyz"), (2 * model.vocab_size, 8))
    words = dict.fromkeys(
        [*BYTE_OF, *("Ġ" * (i % 2) + "".join(row[: 2 + i % 7]) for i, row in enumerate(letters))]
    )
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(words, range(model.vocab_size), strict=False)), [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = tank_runtime.Tokenizer(backend, {}, {})
    grammars = Grammars(tokenizer, model.vocab_size, model.manifest.model.eos_token_ids, {})
    return grammars.compile(f"start: {json_rule(SCHEMA)}")


def check_scores(model: Model) -> None:
    """The likeliest tokens after a prompt, against torch on that prompt's logits."""
    (generation,) = start(model, 1, 64, 1, logprobs=20)
    ids, scores = np.array(list(TOP_LOGPROB.iter_unpack(generation.top_logprobs[0]))).T
    want = torch.from_numpy(model.logits(generation.tokens[:-1])[-1]).log_softmax(-1)
    error = max(
        abs(scores - want.topk(20).values.numpy()).max(), abs(scores - want[ids.astype(int)].numpy()).max()
    )
    print(f"top log-probabilities are off by {error:.4f}")
    if not error < 0.05:
        sys.exit("The log-probabilities are wrong.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--preset", required=True)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    model = tank_runtime.load(
        args.bundle, PAGES, max_batch=max(BATCHES), prefix_cache=False, random_weights=agreement.SEED
    )
    if not agreement.check(model, *agreement.eager_model(args.bundle, model.manifest, args.preset)).passed:
        sys.exit("The bundle does not agree with the eager model.")
    check_scores(model)
    gc.collect()
    results: dict[str, dict] = {"batch": {}, "prompt": {}, "batch 64 with": {}}

    def report(kind: str, case: object, figure: float, goal: float | None) -> None:
        results[kind][case] = figure
        verdict = f"  goal {goal:.2f}: {'met' if figure <= goal else 'missed'}" if goal else ""
        print(f"{kind} {case}: {figure:.2f} ms{verdict}", flush=True)

    for batch, goal in BATCHES.items():
        report("batch", batch, step_time(model, batch).median, goal)
    for length, goal in PROMPTS.items():
        report("prompt", length, prefill_time(model, length).median, goal)
    # The bias keeps a reply inside its string.
    inside = {"logit_bias": {list(BYTE_OF).index('"'): -100}, "ignore_eos": False}
    schema = {"JSON schema": {"grammar": grammar(model), **inside}}
    for name, options in (OPTIONS | schema).items():
        report("batch 64 with", name, step_time(model, 64, **options).median, 1.1 * results["batch"][64])
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
