"""Perplexity, and divergence from a reference model."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..errors import NumericError, OptionError
from ..text.tokenization.tokenizer import Tokenizer

Logits = Callable[[list[int]], NDArray[np.float32]]
#: So many rows are widened to f64 at a time.
_BLOCK = 64


def split_windows(
    tokenizer: Tokenizer, text: str, context: int, limit: int | None = None
) -> list[array[int]]:
    """Pieces of `text` that do not overlap. Each starts with BOS if the tokenizer adds one."""
    tokens = array("i", itertools.islice(tokenizer.encode_long(text), limit))
    marked = tokenizer.encode("a", add_special_tokens=True)
    start = array("i", marked[:1] if marked[:1] != tokenizer.encode("a")[:1] else [])
    size = context - len(start)
    windows = (start + tokens[at : at + size] for at in range(0, len(tokens), size))
    return [window for window in windows if len(window) > 1]


def measure_quality(
    logits: Logits,
    reference: Logits | None,
    windows: Sequence[Sequence[int]],
    advance: Callable[[int], object],
) -> dict[str, float]:
    """Means over every token but the first of each window. KL is from the reference to the model, in nats."""
    loss = reference_loss = divergence = 0.0
    agreements = 0
    for window in map(list, windows):
        ours = logits(window)[:-1]
        theirs = reference(window)[:-1] if reference else None
        if theirs is not None and theirs.shape != ours.shape:
            raise OptionError(
                f"--against knows {theirs.shape[-1]:,} tokens, and the bundle {ours.shape[-1]:,}. "
                "Give the source that the bundle was built from."
            )
        for start in range(0, len(ours), _BLOCK):
            rows = slice(start, start + _BLOCK)
            targets = np.array(window[1:][rows])[:, None]
            q = _log_softmax(ours[rows], "bundle")
            loss -= np.take_along_axis(q, targets, 1).sum()
            if theirs is not None:
                p = _log_softmax(theirs[rows], "--against model")
                reference_loss -= np.take_along_axis(p, targets, 1).sum()
                divergence += (np.exp(p) * (p - q)).sum()
                agreements += int((p.argmax(1) == q.argmax(1)).sum())
        advance(len(window))
    count = sum(len(window) - 1 for window in windows)
    result = {"perplexity": _perplexity(loss / count, "bundle"), "tokens": count}
    if reference:
        result["reference_perplexity"] = _perplexity(reference_loss / count, "--against model")
        result["kl_divergence"] = float(divergence / count)
        result["top1_agreement"] = agreements / count
    return result


def _perplexity(loss: float, whose: str) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        raise NumericError(
            f"The {whose} loses {loss:.3g} nats a token, so its perplexity is beyond any float. "
            "`tank verify BUNDLE` names the layer at fault."
        ) from None


def _log_softmax(logits: NDArray[np.float32], whose: str) -> NDArray[np.float64]:
    if not np.isfinite(logits).all():
        raise NumericError(f"The logits of the {whose} are not finite. `tank verify BUNDLE` names the layer.")
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
