"""What transformers gives for a toy, and how far tank's results are from it."""

import numpy as np
import torch

from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source

TOKENS = np.random.default_rng(0).integers(3, 320, 40).tolist()


def distance(ours, theirs):
    return np.linalg.norm(np.asarray(ours) - np.asarray(theirs)) / np.linalg.norm(theirs)


def greedy(model, prompt, count):
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(input_ids=torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()


def ours(source):
    return eager.logits(Transformer(open_source(source)), TOKENS)


def typical_distance(logits, expected):
    """Rounding sends a few tokens to other experts."""
    return np.quantile([distance(*pair) for pair in zip(logits, expected, strict=True)], 0.75)


def prompt_of(length, seed=0):
    return np.random.default_rng([seed, length]).integers(3, 320, length).tolist()


def toy_logits(toy, tokens):
    with torch.no_grad():
        return toy.model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def toy_greedy(toy, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(toy_logits(toy, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
