"""The first half of sparse attention: a small scan of all keys picks the few that attention then reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import Dim, TensorType
from .attention import KvCache
from .base import Op
from .batching import FIRST_PAGE, PAGE_LIST, POSITION, ROW_TABLE, ROWS
from .latent_attention import count_up_to, rotate, update_cache
from .paging import indices


def _count(mask: Tensor) -> Tensor:
    return mask.sum(1, keepdim=True, dtype=torch.int32)


@dataclass(frozen=True)
class Indexer(Op, name="indexer"):
    """Caches each row's key, and gives the positions of the `picked` keys that score highest for the row.

    A key gets a layer norm, and then RoPE turns its first `rope_dim` elements and those of each head of `q`.
    Its score is the sum over the heads of `weights * relu(q . key)`. Of equal scores the earlier key wins.
    The positions are in rising order, and -1 fills a row that sees fewer keys.

    The keys end the vectors of `LatentAttention`'s cache, and are never scaled.
    """

    heads: int
    head_dim: int
    rope_dim: int
    picked: int
    #: Only this many positions of a sequence are scanned, which bounds the memory for their scores.
    longest: int
    #: This many elements of a cached vector come before the key.
    held_dim: int
    dtype: str
    cache: KvCache
    eps: float
    norm_dtypes: tuple[str, str]
    #: Whether RoPE turns neighbours, and not elements that are half of `rope_dim` apart.
    interleaved: bool
    scalars: ClassVar[tuple[str, ...]] = ("layer", "decode_rows")

    @property
    def vector_dim(self) -> int:
        return self.held_dim + self.head_dim

    @property
    def cache_type(self) -> TensorType:
        page = self.cache.layers * self.cache.page_size * self.vector_dim
        return TensorType((Dim("pool"), page), self.cache.dtype)

    def inputs(self) -> dict[str, TensorType]:
        return {
            "q": TensorType((ROWS, self.heads * self.head_dim), self.dtype),
            "key": TensorType((ROWS, self.head_dim), self.dtype),
            "weights": TensorType((ROWS, self.heads), "f32"),
            "norm": TensorType((self.head_dim,), self.norm_dtypes[0]),
            "norm_bias": TensorType((self.head_dim,), self.norm_dtypes[1]),
            "rope": TensorType((ROWS, self.rope_dim), "f32"),
            "rows": ROW_TABLE,
            "pages": PAGE_LIST,
            "cache": self.cache_type,
        }

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.picked), "i32"), "cache": self.cache_type}

    def reference(self, layer: int, decode_rows: int, **operands: Tensor) -> tuple[Tensor, Tensor]:
        scores, cache = self.scores(layer, operands)
        # IREE has no stable sort. So this finds the bar that the picks reach, four bits at a time.
        # The sums wrap around, from the lowest int32 upwards.
        bits = scores.view(torch.int32)
        ranks = torch.where(bits < 0, -(2**31) - bits, bits)
        bar, digits = torch.full_like(ranks[:, :1], -(2**31)), 1 + indices(15, scores)
        for shift in range(28, -1, -4):
            reaching = (ranks[:, None] >= (bar + digits * 2**shift)[..., None]).sum(2, dtype=torch.int32)
            bar = bar + _count(reaching >= self.picked) * 2**shift
        above, on = ranks > bar, ranks == bar
        room = self.picked - _count(above)
        kept = (above | (on & (on.int().cumsum(1, dtype=torch.int32) <= room))) & (scores != -torch.inf)
        first = operands["rows"][:, FIRST_PAGE, None].long() * self.cache.page_size
        places = torch.arange(self.picked, device=scores.device) + first * 0
        positions = count_up_to(kept.int().cumsum(1, dtype=torch.int32), places, first, self.longest)
        return torch.where(places < _count(kept), positions, -1).int(), cache

    def scores(self, layer: int, operands: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns each row's score for every slot of the batch's pages, and the updated cache.

        A slot that the row does not see scores minus infinity.
        """
        key = operands["key"].float()
        key = key - key.mean(1, keepdim=True)
        key = key * (key.square().mean(1, keepdim=True) + self.eps).rsqrt()
        key = self._rotate((key * operands["norm"].float() + operands["norm_bias"].float())[None], operands)[
            0
        ]
        keys, positions, cache = update_cache(
            self.cache, layer, operands, key, self.held_dim, self.vector_dim
        )
        q = self._rotate(operands["q"].float().unflatten(1, (self.heads, -1)).permute(1, 0, 2), operands)
        # Matrix units take the queries in the activations' type.
        q = q.to(operands["q"].dtype).float()
        scores = (F.linear(q, keys).relu() * operands["weights"].T[..., None]).sum(0)
        last = operands["rows"][:, POSITION, None].clamp(max=self.longest - 1)
        return torch.where((positions >= 0) & (positions <= last), scores, -torch.inf), cache

    def _rotate(self, x: Tensor, operands: dict[str, Tensor]) -> Tensor:
        turned = rotate(x[..., : self.rope_dim], operands["rope"], self.interleaved)
        return torch.cat([turned, x[..., self.rope_dim :]], 2) if self.rope_dim < self.head_dim else turned
