"""llama.cpp's IQ1, IQ2 and IQ3 types, and how to take their blocks apart. `gguf` has the codebooks.

Small scales grow to bytes, and seven signs with a parity to eight. IQ3_S is near enough to 4 bits that its
indexes are replaced by their codes, which are quicker to decode.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .codebook import BLOCK, NIBBLES, Codebook
from .grouped import Factor, Grouped, split_bytes

_FACTORS = (Factor("scale", "u8"), Factor("outer_scale", "f16", BLOCK))
#: An IQ1 weight is -1, 0 or 1, plus or minus an eighth. These are in eighths.
_IQ1_LEVELS = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)


class Parts(NamedTuple):
    """What blocks hold, each as `[rows, blocks, n]`. A group's scale is `(2 * scales + 1) * d`."""

    d: Tensor
    scales: Tensor
    indexes: Tensor
    signs: Tensor | None = None


@dataclass(frozen=True)
class IndexedBlock:
    """It has the methods of `ggml.Block` that read a file."""

    storage: Grouped
    #: The fields take this many bytes, in this order.
    sizes: tuple[int, ...]
    parts: Callable[..., Parts]

    def codes(self, rows: Tensor) -> Tensor:
        parts = self._parts(rows)
        if isinstance(self.storage, Codebook):
            return self.storage.join(parts.indexes, parts.signs)
        assert parts.signs is not None
        return (
            torch.from_numpy(_grid(self.storage.name))[parts.indexes].flatten(1) | parts.signs.flatten(1) << 3
        )

    def factors(self, rows: Tensor) -> dict[str, Tensor]:
        parts = self._parts(rows)
        d = parts.d.flatten(1).clone().view(torch.float16)
        return {"scale": (2 * parts.scales + 1).to(torch.uint8).flatten(1), "outer_scale": d}

    def _parts(self, rows: Tensor) -> Parts:
        return self.parts(*rows.unflatten(1, (-1, sum(self.sizes))).split(list(self.sizes), 2))


@functools.cache
def _grid(name: str) -> np.ndarray:
    """Returns the codebook, in which each weight is the place of its value among the type's few.

    It may first be needed during a trace, where torch's tensors hold no values.
    """
    import gguf

    kind = getattr(gguf.quants, name.upper())
    kind.init_grid()
    return np.searchsorted(kind.grid_map, kind.grid[0, 0]).astype(np.uint8)


@functools.cache
def _entries(name: str) -> tuple[int, ...]:
    """The twelfth bit of an IQ1 index is the sign of its eighth."""
    codes = np.concatenate([_grid(name), _grid(name) | 8]) if name.startswith("iq1") else _grid(name)
    return tuple((codes << 4 * np.array(NIBBLES[: codes.shape[1]])).sum(1).astype(np.int32).tolist())


def _numbers(raw: Tensor, size: int) -> Tensor:
    """Reads unsigned numbers of `size` bytes."""
    return (raw.unflatten(2, (-1, size)).long() << torch.arange(0, 8 * size, 8)).sum(3)


def _fields(numbers: Tensor, bits: int) -> Tensor:
    """Returns the lowest four fields of each number."""
    return (numbers[..., None] >> torch.arange(0, 4 * bits, bits) & 2**bits - 1).flatten(2)


def _with_parity(sevens: Tensor) -> Tensor:
    """The eighth sign makes the number of negative weights even."""
    signs = split_bytes(sevens.to(torch.uint8), 1).unflatten(2, (-1, 8))
    signs[..., 7] = signs.sum(3, dtype=torch.uint8) & 1
    return signs.flatten(2)


def _iq1_s(d: Tensor, low: Tensor, rest: Tensor) -> Parts:
    rest = _numbers(rest, 2)
    high = _fields(rest, 3) | (rest >> 15 << 3).repeat_interleave(4, 2)
    return Parts(d, rest >> 12 & 7, low | high << 8)


def _iq1_m(low: Tensor, high: Tensor, rest: Tensor) -> Parts:
    """Its `d` is in the top nibbles of the four words of scales."""
    nibbles = rest[..., 1::2] >> 4
    d = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return Parts(d, _fields(_numbers(rest, 2), 3), low | split_bytes(high, 4).int() << 8)


def _iq2_xxs(d: Tensor, chunks: Tensor) -> Parts:
    indexes, rest = (half.flatten(2) for half in chunks.unflatten(2, (-1, 8)).split(4, 3))
    return _iq3_xxs(d, indexes, rest)


def _iq2_xs(d: Tensor, words: Tensor, scales: Tensor) -> Parts:
    words = _numbers(words, 2)
    return Parts(d, split_bytes(scales, 4), words & 511, _with_parity(words >> 9))


def _iq2_s(d: Tensor, low: Tensor, signs: Tensor, high: Tensor, scales: Tensor) -> Parts:
    return Parts(d, split_bytes(scales, 4), low | split_bytes(high, 2).int() << 8, split_bytes(signs, 1))


def _iq3_xxs(d: Tensor, indexes: Tensor, rest: Tensor) -> Parts:
    rest = _numbers(rest, 4)
    return Parts(d, rest >> 28, indexes, _with_parity(_fields(rest, 7)))


def _iq3_s(d: Tensor, low: Tensor, high: Tensor, signs: Tensor, scales: Tensor) -> Parts:
    return Parts(d, split_bytes(scales, 4), low | split_bytes(high, 1).int() << 8, split_bytes(signs, 1))


def _levels(*magnitudes: int) -> tuple[int, ...]:
    padded = (*magnitudes, *[0] * 8)[:8]
    return (*padded, *(-each for each in padded))


def _type(
    name: str, group: int, levels: tuple[int, ...], unit: float, vector: int = 0, high_bits: int = 0
) -> Grouped:
    zero = -min(levels)
    table = tuple(zero + level for level in levels)
    if not vector:
        return Grouped(name, bits=4, group=group, factors=_FACTORS, table=table, zero=zero, unit=unit)
    return Codebook(
        name, group=group, factors=_FACTORS, table=table, zero=zero, unit=unit, vector=vector,
        high_bits=high_bits, signed=levels is not _IQ1_LEVELS, entries=functools.partial(_entries, name),
    )  # fmt: skip


_IQ2_LEVELS = _levels(8, 25, 43)
_BLOCKS = (
    IndexedBlock(_type("iq1_s", 32, _IQ1_LEVELS, 1 / 8, 8, 4), (2, 32, 16), _iq1_s),
    IndexedBlock(_type("iq1_m", 16, _IQ1_LEVELS, 1 / 8, 8, 4), (32, 16, 8), _iq1_m),
    IndexedBlock(_type("iq2_xxs", 32, _IQ2_LEVELS, 1 / 8, 8), (2, 64), _iq2_xxs),
    IndexedBlock(_type("iq2_xs", 16, _IQ2_LEVELS, 1 / 8, 8, 1), (2, 64, 8), _iq2_xs),
    IndexedBlock(_type("iq2_s", 16, _IQ2_LEVELS, 1 / 8, 8, 2), (2, 32, 32, 8, 8), _iq2_s),
    IndexedBlock(
        _type("iq3_xxs", 32, _levels(4, 12, 20, 28, 36, 44, 52, 62), 1 / 4, 4), (2, 64, 32), _iq3_xxs
    ),
    IndexedBlock(_type("iq3_s", 32, _levels(*range(1, 16, 2)), 1.0), (2, 64, 8, 32, 4), _iq3_s),
)
#: The keys are llama.cpp's names of the types, in lower case.
BLOCKS = {block.storage.name: block for block in _BLOCKS}
