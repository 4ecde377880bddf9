"""Formats in which one index names the 4-bit codes of 4 or 8 neighbouring weights, in a fixed codebook.

They have the factors and the tiles of `Grouped`, and only their codes lie differently. For each *block* of
256 inputs a row has these words, each of which lies beside those of the tile's other rows:

- the low byte of each index;
- if the format is `signed`, a word of signs for each chunk;
- the `high_bits` of each index, from the low bits of a word up.

An *octet* is a word with the codes of 8 weights, of which weight `i` is in the nibble `NIBBLES[i]`. An entry
of the codebook is an octet, or the low half of one. Bit 3 of a code is its sign. For the chunk's octet `j`,
those bits are `signs << j & 0x88888888`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .grouped import CHUNK, TILE, Grouped, tiled

BLOCK = 256
#: With this order, a shift and a mask give a pair of neighbours in two bytes, as a GPU's matrix unit needs.
NIBBLES = (0, 2, 1, 3, 4, 6, 5, 7)
_SIGN_BITS = [4 * nibble + 3 - j for j in range(4) for nibble in NIBBLES]


@dataclass(frozen=True, kw_only=True)
class Codebook(Grouped):
    bits: int = 4
    #: An index stands for this many weights.
    vector: int
    high_bits: int
    signed: bool
    #: This gives the codebook, as signed words.
    entries: Callable[[], tuple[int, ...]]

    @property
    def span(self) -> int:
        return BLOCK

    @property
    def span_words(self) -> int:
        return BLOCK // self.vector // 4 + BLOCK // CHUNK * self.signed + self.high_bits

    def join(self, indexes: Tensor, signs: Tensor | None) -> Tensor:
        """Returns what `pack` takes. Both are `[rows, blocks, n]`, with a sign bit for each weight."""
        planes = [(indexes & 255).to(torch.uint8).contiguous().view(torch.int32)]
        if signs is not None:
            planes.append(_as_words(signs.unflatten(2, (-1, CHUNK)), torch.tensor(_SIGN_BITS)))
        if self.high_bits:
            planes.append(
                _as_words(
                    (indexes >> 8).unflatten(2, (self.high_bits, -1)), torch.arange(0, 32, self.high_bits)
                )
            )
        return torch.cat(planes, 2).flatten(1)

    def pack(self, values: Tensor) -> Tensor:
        return tiled(values)

    def unpack(self, codes: Tensor) -> Tensor:
        def constant(values: Iterable[int]) -> Tensor:
            return torch.tensor(list(values), dtype=torch.int32, device=codes.device)

        def fields(words: Tensor, places: Iterable[int], bits: int) -> Tensor:
            return ((words[..., None] >> constant(places)) & (2**bits - 1)).flatten(2)

        words = codes.unflatten(1, (-1, self.span_words, TILE)).permute(0, 3, 1, 2).flatten(0, 1)
        low, high = BLOCK // self.vector // 4, self.high_bits
        indexes = fields(words[..., :low], range(0, 32, 8), 8)
        if high:
            indexes = indexes + 256 * fields(words[..., -high:], range(0, 32, high), high)
        entries = F.embedding(indexes, constant(self.entries())[:, None])[..., 0]
        values = fields(entries, (4 * nibble for nibble in NIBBLES[: self.vector]), 4)
        if self.signed:
            values = values + 8 * fields(words[..., low : low + BLOCK // CHUNK], _SIGN_BITS, 1)
        return self.looked_up(values.flatten(1))


def _as_words(fields: Tensor, places: Tensor) -> Tensor:
    """Joins the last axis of `fields` into a word, each from its bit in `places` on."""
    return (fields.int() << places.int()).sum(-1, dtype=torch.int32)
