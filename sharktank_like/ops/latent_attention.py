"""Attention that caches one short vector a token, from which every head's key and value follow."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import Dim, TensorType
from .attention import MASKED, KvCache, to_cache
from .base import Op
from .batching import FIRST_PAGE, PAGE_LIST, POSITION, ROW_TABLE, ROWS
from .linear import Norm
from .paging import indices, put_vectors


def rotate(x: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    """Gives the first of every pair, and then the second. `x` is `[heads, rows, rope_dim]`."""
    half = x.shape[2] // 2
    cos, sin = table[:, :half], table[:, half:]
    low, high = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    return torch.cat([low * cos - high * sin, high * cos + low * sin], 2)


def count_up_to(rising: Tensor, values: Tensor, start: Tensor | int, most: int) -> Tensor:
    """For each of a row's values, counts that row's entries from `start` on that are no larger.

    It finds four bits of the count at a time, and gives at least `most` if all `most` entries are that small.
    """
    count, digits = torch.zeros_like(values), torch.arange(1, 16, device=values.device)
    # No batch has 2**28 slots, and a longer context would overflow the places.
    for shift in reversed(range(0, min(most.bit_length(), 28), 4)):
        places = ((start + count)[..., None] + (digits * 2**shift - 1)).clamp(max=rising.shape[1] - 1)
        entries = rising[..., None].expand(-1, -1, len(digits)).gather(1, places)
        count = count + (entries <= values[..., None]).sum(2, dtype=torch.int32) * 2**shift
    return count


def update_cache(
    kind: KvCache, layer: int, operands: dict[str, Tensor], fresh: Tensor, start: int, vector_dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Writes `fresh` into each row's cached vector, from its element `start` on.

    Returns those elements of every slot of the batch's pages, the position that each slot would have in each
    row's sequence, and the cache.
    """
    rows, pages, cache = operands["rows"], operands["pages"], operands["cache"]
    size, width = kind.page_size, fresh.shape[1]
    # The cache as one list of pieces, of which `fresh` fills whole ones. Slicing it would copy the pool.
    piece = math.gcd(start, width, vector_dim)
    own = start // piece + indices(width // piece, cache)

    def piece_ids(page: Tensor, position: Tensor) -> Tensor:
        vector = (page * kind.layers + layer) * size + position % size
        return (vector[:, None] * (vector_dim // piece) + own).flatten()

    position = rows[:, POSITION].clamp(min=0)
    written = piece_ids(
        pages.index_select(0, rows[:, FIRST_PAGE] + position // size) * (rows[:, POSITION] >= 0), position
    )
    pieces = put_vectors(
        cache.view(-1, piece), written, to_cache(fresh, kind.dtype).reshape(-1, piece), pages
    )
    slots = indices(pages.shape[0] * size, pages)
    held = F.embedding(piece_ids(pages.index_select(0, slots // size), slots), pieces).reshape(-1, width)
    return held.float(), (slots - rows[:, FIRST_PAGE, None] * size).long(), pieces.view(cache.shape)


@dataclass(frozen=True)
class LatentAttention(Op, name="latent_attention", version=2):
    """`kv` is a latent, which is normed, and then one rotated part that ends the key of every head.

    A page is `[layers, page_size, vector_dim]`. `weight` has, for each head, the rows that make the start of
    its key from a latent and then those that make its value. They are applied to the queries and to the
    results instead, so no key or value is ever formed. The rest is as in `Attention`.
    """

    heads: int
    latent_dim: int
    key_dim: int
    rope_dim: int
    value_dim: int
    dtype: str
    #: Of two scales, only the first is used.
    cache: KvCache
    weight_dtype: str
    scale: float
    norm: Norm
    #: Whether RoPE turns neighbours, and not elements that are half of `rope_dim` apart.
    interleaved: bool = True
    #: In sparse attention, a row sees only the positions in `picks`, which `Indexer` gives. It has this many.
    picked: int = 0
    #: A cached vector ends with a key of the indexer, of this size.
    index_dim: int = 0
    writes_cache: ClassVar[bool] = True
    scalars: ClassVar[tuple[str, ...]] = ("layer", "decode_rows")
    optional: ClassVar[tuple[str, ...]] = ("kv_scale", "picks")

    @property
    def held_dim(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def vector_dim(self) -> int:
        return self.held_dim + self.index_dim

    @property
    def cache_type(self) -> TensorType:
        return TensorType(
            (Dim("pool"), self.cache.layers * self.cache.page_size * self.vector_dim), self.cache.dtype
        )

    def inputs(self) -> dict[str, TensorType]:
        outputs = self.heads * (self.key_dim + self.value_dim)
        types = {
            "q": TensorType((ROWS, self.heads * (self.key_dim + self.rope_dim)), self.dtype),
            "kv": TensorType((ROWS, self.held_dim), self.dtype),
            "norm": TensorType((self.latent_dim,), self.norm.dtype),
            "weight": TensorType((outputs, self.latent_dim), self.weight_dtype),
            "rope": TensorType((ROWS, self.rope_dim), "f32"),
            "rows": ROW_TABLE,
            "pages": PAGE_LIST,
            "cache": self.cache_type,
        }
        if self.cache.scales:
            types["kv_scale"] = TensorType((2,) * (self.cache.scales - 1), "f32")
        if self.picked:
            types["picks"] = TensorType((ROWS, self.picked), "i32")
        return types

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.heads * self.value_dim), self.dtype), "cache": self.cache_type}

    def keys_and_values(self, operands: dict[str, Tensor]) -> Tensor:
        """`[rows, held_dim]` in f32."""
        latent, key = operands["kv"].float().split([self.latent_dim, self.rope_dim], 1)
        turned = rotate(key[None], operands["rope"], self.interleaved)[0]
        return torch.cat([self.norm.apply(latent, operands["norm"]), turned], 1)

    def reference(self, layer: int, decode_rows: int, **operands: Tensor) -> tuple[Tensor, Tensor]:
        kv_scale = operands["kv_scale"].flatten()[:1] if self.cache.scales else 1.0
        fresh = self.keys_and_values(operands) / kv_scale
        held, positions, cache = update_cache(self.cache, layer, operands, fresh, 0, self.vector_dim)
        held, last = held * kv_scale, operands["rows"][:, POSITION, None]
        visible = (positions >= 0) & (positions <= last)
        if self.picked:
            picks = torch.where(operands["picks"] < 0, 2**31, operands["picks"].long())
            place = count_up_to(picks, positions - 1, 0, self.picked).clamp(max=self.picked - 1)
            visible = visible & (picks.gather(1, place) == positions)
        q = operands["q"].float().unflatten(1, (self.heads, -1)).permute(1, 0, 2)
        absorbed = self._absorb(q[..., : self.key_dim], operands)
        q = torch.cat([absorbed, rotate(q[..., self.key_dim :], operands["rope"], self.interleaved)], 2)
        weights = torch.where(visible, F.linear(q, held) * self.scale, MASKED).softmax(2)
        latents = torch.where(held.abs() < torch.inf, held, 0.0)[:, : self.latent_dim]
        out = self._expand(F.linear(weights, latents.T), operands)
        out = out.permute(1, 0, 2).flatten(1) * (last >= 0)
        return out.to(operands["q"].dtype), cache

    def _absorb(self, q: Tensor, operands: dict) -> Tensor:
        """Turns each head's queries into vectors that can be multiplied with latents."""
        return torch.bmm(q, operands["weight"].float().unflatten(0, (self.heads, -1))[:, : self.key_dim])

    def _expand(self, latents: Tensor, operands: dict) -> Tensor:
        """Turns each head's weighted sums of latents into those of its values."""
        by_head = operands["weight"].float().unflatten(0, (self.heads, -1))
        return torch.bmm(latents, by_head[:, self.key_dim :].transpose(1, 2))
