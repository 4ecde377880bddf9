"""Checks of what callers pass in. Kernels trust their indices, so nothing reaches them unchecked."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import RequestError, TankError


def integer(name: str, value: Any, least: int | None = None, error: type[TankError] = RequestError) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise error(f"{name} must be an integer, not {value!r}.")
    if least is not None and int(value) < least:
        raise error(f"{name} must be at least {least}, not {value}.")
    return int(value)


def integer_array(name: str, value: Any, shape: tuple[int | str, ...]) -> NDArray[np.int64]:
    """A private copy of `value`. A name in `shape` stands for any size but 0."""
    wanted = f"{name} must be integers of shape [{', '.join(map(str, shape))}]"
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise RequestError(f"{wanted}, with rows of one length.") from None
    if array.size == 0:
        raise RequestError(f"{name} is empty.")
    sizes = zip(shape, array.shape, strict=False)
    fits = array.ndim == len(shape) and all(isinstance(want, str) or want == size for want, size in sizes)
    if array.dtype.kind not in "iu" or not fits:
        raise RequestError(f"{wanted}, not {array.dtype} of shape {list(array.shape)}.")
    return array.astype(np.int64)


def within(name: str, values: NDArray[np.int64], low: int, high: int, meaning: str) -> None:
    """Refuses values outside `low` to `high`, both included."""
    outside = values[(values < low) | (values > high)]
    if outside.size:
        raise RequestError(f"{name} holds {outside[0]}, but {meaning} run from {low} to {high}.")


def token_ids(name: str, value: Any, vocab_size: int) -> NDArray[np.int64]:
    tokens = integer_array(name, value, ("tokens",))
    within(name, tokens, 0, vocab_size - 1, "token ids")
    return tokens
