"""An encoder's attention, over texts that lie one after another with no padding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import Dim, TensorType
from .base import Op
from .batching import ROWS

#: For each text, the rows of its tokens in order. A shorter text repeats its last row.
PLACES = TensorType((Dim("texts"), Dim("longest")), "i32")


@dataclass(frozen=True)
class TextAttention(Op, name="text_attention"):
    """Each token sees all of its own text. A row of `qkv` has q, k and v side by side."""

    heads: int
    head_dim: int
    dtype: str
    #: A token sees only keys that are at most this far from it. 0 is no limit.
    window: int = 0
    #: With this, `bias[head, reach + key - query]` is added to each score. A text has `reach` tokens at most.
    reach: int = 0
    optional: ClassVar[tuple[str, ...]] = ("bias",)

    def inputs(self) -> dict[str, TensorType]:
        types = {"qkv": TensorType((ROWS, 3 * self.heads * self.head_dim), self.dtype), "places": PLACES}
        return types | ({"bias": TensorType((self.heads, 2 * self.reach), "f32")} if self.reach else {})

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.heads * self.head_dim), self.dtype)}

    def reference(self, qkv: Tensor, places: Tensor, bias: Tensor | None = None) -> Tensor:
        q, k, v = (x.float().unflatten(1, (self.heads, -1)).transpose(0, 1) for x in qkv.chunk(3, 1))
        rows = torch.arange(qkv.shape[0], dtype=torch.int32, device=qkv.device)
        text, distance = (rows[:, None] >= places[:, 0]).float().sum(1), rows - rows[:, None]
        seen = text == text[:, None]
        if self.window:
            seen = seen & (distance.abs() <= self.window)
        scores = q @ k.transpose(1, 2) * self.head_dim**-0.5
        if bias is not None:
            columns = (distance + self.reach).clamp(0, 2 * self.reach - 1)
            scores = scores + F.embedding(columns.long(), bias.T).permute(2, 0, 1)
        scores = torch.where(seen, scores, -torch.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return (weights @ v / weights.sum(-1, keepdim=True)).transpose(0, 1).flatten(1).to(qkv.dtype)
