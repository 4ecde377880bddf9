"""Attention that caches one short vector a token, from which every head's key and value follow."""

from __future__ import annotations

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


@dataclass(frozen=True)
class LatentAttention(Op, name="latent_attention", version=2):
    """`kv` is a latent, which is normed, and then one rotated part that ends the key of every head.

    A page is `[layers, page_size, latent_dim + rope_dim]`. `weight` has, for each head, the rows that make
    the start of its key from a latent and then those that make its value. They are applied to the queries and
    to the results instead, so no key or value is ever formed. The rest is as in `Attention`.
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
    writes_cache: ClassVar[bool] = True
    scalars: ClassVar[tuple[str, ...]] = ("layer", "decode_rows")
    optional: ClassVar[tuple[str, ...]] = ("kv_scale",)

    @property
    def held_dim(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def cache_type(self) -> TensorType:
        return TensorType(
            (Dim("pool"), self.cache.layers * self.cache.page_size * self.held_dim), self.cache.dtype
        )

    def inputs(self) -> dict[str, TensorType]:
        outputs = self.heads * (self.key_dim + self.value_dim)
        return {
            "q": TensorType((ROWS, self.heads * (self.key_dim + self.rope_dim)), self.dtype),
            "kv": TensorType((ROWS, self.held_dim), self.dtype),
            "norm": TensorType((self.latent_dim,), self.norm.dtype),
            "weight": TensorType((outputs, self.latent_dim), self.weight_dtype),
            "rope": TensorType((ROWS, self.rope_dim), "f32"),
            "rows": ROW_TABLE,
            "pages": PAGE_LIST,
            "cache": self.cache_type,
        } | ({"kv_scale": TensorType((2,) * (self.cache.scales - 1), "f32")} if self.cache.scales else {})

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.heads * self.value_dim), self.dtype), "cache": self.cache_type}

    def keys_and_values(self, operands: dict[str, Tensor]) -> Tensor:
        """`[rows, held_dim]` in f32."""
        latent, key = operands["kv"].float().split([self.latent_dim, self.rope_dim], 1)
        turned = self._rotate(key[None], operands["rope"])[0]
        return torch.cat([self.norm.apply(latent, operands["norm"]), turned], 1)

    def reference(self, layer: int, decode_rows: int, **operands: Tensor) -> tuple[Tensor, Tensor]:
        rows, pages, cache = operands["rows"].long(), operands["pages"].long(), operands["cache"]
        kv_scale, size = (
            operands["kv_scale"].flatten()[:1] if self.cache.scales else 1.0,
            self.cache.page_size,
        )
        live, position = rows[:, POSITION] >= 0, rows[:, POSITION].clamp(min=0)
        page = pages.index_select(0, rows[:, FIRST_PAGE] + position // size) * live
        written, every = (
            (page * self.cache.layers + layer) * size + position % size,
            slice(rows.numel() * pages.numel()),
        )
        fresh = to_cache(self.keys_and_values(operands) / kv_scale, self.cache.dtype)
        vectors = cache.view(-1, self.held_dim).index_put_((written[every],), fresh[every])

        slots = torch.arange(pages.shape[0] * size, device=pages.device)
        read = (pages.index_select(0, slots // size) * self.cache.layers + layer) * size + slots % size
        held, first = F.embedding(read, vectors).float() * kv_scale, rows[:, FIRST_PAGE, None] * size
        visible = (slots >= first) & (slots <= first + rows[:, POSITION, None])
        q = operands["q"].float().unflatten(1, (self.heads, -1)).permute(1, 0, 2)
        absorbed = self._absorb(q[..., : self.key_dim], operands)
        q = torch.cat([absorbed, self._rotate(q[..., self.key_dim :], operands["rope"])], 2)
        weights = torch.where(visible, F.linear(q, held) * self.scale, MASKED).softmax(2)
        latents = torch.where(held.abs() < torch.inf, held, 0.0)[:, : self.latent_dim]
        out = self._expand(F.linear(weights, latents.T), operands)
        out = out.permute(1, 0, 2).flatten(1) * live[:, None]
        return out.to(operands["q"].dtype), vectors.view(cache.shape)

    def _absorb(self, q: Tensor, operands: dict) -> Tensor:
        """Turns each head's queries into vectors that can be multiplied with latents."""
        return torch.bmm(q, operands["weight"].float().unflatten(0, (self.heads, -1))[:, : self.key_dim])

    def _expand(self, latents: Tensor, operands: dict) -> Tensor:
        """Turns each head's weighted sums of latents into those of its values."""
        by_head = operands["weight"].float().unflatten(0, (self.heads, -1))
        return torch.bmm(latents, by_head[:, self.key_dim :].transpose(1, 2))

    def _rotate(self, x: Tensor, table: Tensor) -> Tensor:
        """The first of every pair, and then the second. `x` is `[heads, rows, rope_dim]`."""
        half = self.rope_dim // 2
        cos, sin = table[:, :half], table[:, half:]
        low, high = (x[..., 0::2], x[..., 1::2]) if self.interleaved else (x[..., :half], x[..., half:])
        return torch.cat([low * cos - high * sin, high * cos + low * sin], 2)
