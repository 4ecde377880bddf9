"""Scaled dot-product attention without a cache, for plain modules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..tensors import Dim, TensorType
from .base import Op

_BATCH, _QUERIES, _KEYS = Dim("batch"), Dim("queries"), Dim("keys")


@dataclass(frozen=True)
class DenseAttention(Op, name="dense_attention"):
    """`F.scaled_dot_product_attention` on `[batch, tokens, heads, size]`, the layout that linears give.

    Neighbouring query heads share a KV head. A query that sees no key gives zeros.
    """

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: str
    scale: float
    #: Query i sees the keys 0 to i.
    causal: bool = False
    #: The dtype of a mask that is added to the scores, if there is one.
    mask: str | None = None
    #: Whether the mask has a batch, a head and a query axis. One that it lacks has the size 1.
    mask_axes: tuple[bool, ...] = (False, False, False)
    #: The largest `head_dim` and `value_dim` that kernels take.
    widest_head: ClassVar[int] = 256
    optional: ClassVar[tuple[str, ...]] = ("mask",)

    def inputs(self) -> dict[str, TensorType]:
        types = {
            "query": TensorType((_BATCH, _QUERIES, self.heads, self.head_dim), self.dtype),
            "key": TensorType((_BATCH, _KEYS, self.kv_heads, self.head_dim), self.dtype),
            "value": TensorType((_BATCH, _KEYS, self.kv_heads, self.value_dim), self.dtype),
        }
        if self.mask:
            axes = zip((_BATCH, self.heads, _QUERIES), self.mask_axes, strict=True)
            types["mask"] = TensorType((*(size if has else 1 for size, has in axes), _KEYS), self.mask)
        return types

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((_BATCH, _QUERIES, self.heads, self.value_dim), self.dtype)}

    def reference(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (x.float().permute(0, 2, 1, 3) for x in (query, key, value))
        if self.kv_heads != self.heads:
            shared = torch.arange(self.heads, device=q.device) // (self.heads // self.kv_heads)
            k, v = k.index_select(1, shared), v.index_select(1, shared)
        scores = q @ k.transpose(2, 3) * self.scale
        if mask is not None:
            scores = scores + mask.float()
        if self.causal:
            rows, columns = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
            scores = torch.where(columns <= rows[:, None], scores, -torch.inf)
        weights = (scores - scores.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)).exp()
        out = weights @ v / weights.sum(-1, keepdim=True).clamp(min=1e-30)
        return out.permute(0, 2, 1, 3).to(query.dtype).contiguous()
