"""The measures of error, and a cache's pages as rows to compare."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.manifest import Pool


def cache_by_token(held: NDArray[Any], pools: Sequence[Pool], tokens: int) -> NDArray[np.float32]:
    """One sequence's pages of keys and values, in order, as `[layers, tokens, values]`, padded with zeros."""
    layers: dict[int, NDArray[Any]] = {}
    for pool in (pool for pool in pools if pool.kind != "recurrent"):
        own, held = np.split(held, [pool.page_elements], 1)
        split = own.reshape(len(own), len(pool.layers) + pool.spare_layers, -1, pool.page_size, pool.head_dim)
        rows = split.transpose(1, 0, 3, 2, 4).reshape(split.shape[1], len(own) * pool.page_size, -1)
        layers.update(zip(pool.layers, rows[:, :tokens], strict=False))
    widest = max(rows.shape[1] for rows in layers.values())
    return np.stack([np.pad(layers[i], [(0, 0), (0, widest - layers[i].shape[1])]) for i in sorted(layers)])


def lengths(rows: NDArray[Any]) -> NDArray[np.float64]:
    return np.linalg.norm(rows.astype(np.float64), axis=-1)


def row_errors(got: NDArray[Any], expected: NDArray[Any], sizes: Any = None) -> NDArray[np.float64]:
    """The length of each row's difference over `sizes`, or over the expected row's length."""
    sizes = lengths(expected) if sizes is None else sizes
    with np.errstate(invalid="ignore"):
        return lengths(got.astype(np.float64) - expected) / np.maximum(sizes, 1e-30)


def centred(logits: NDArray[Any]) -> NDArray[np.float64]:
    """A shift of all logits changes no probability, and must not hide an error."""
    with np.errstate(invalid="ignore"):
        return logits - logits.mean(-1, keepdims=True, dtype=np.float64)


def overall(errors: NDArray[np.float64]) -> float:
    """The root mean square."""
    return float(np.sqrt(np.mean(errors**2)))


def worst_row(got: NDArray[Any], expected: NDArray[Any]) -> float:
    """The longest row of the difference, over a typical row's length.

    It is infinite if integers differ, or if the values that are not finite are in other places.
    """
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(got, expected) else math.inf
    if not np.array_equal(np.isfinite(got), np.isfinite(expected)):
        return math.inf
    got, expected = (np.where(np.isfinite(x), x, 0).reshape(len(x), -1) for x in (got, expected))
    return float(lengths(got - expected).max()) / max(overall(lengths(expected)), 1e-30)
