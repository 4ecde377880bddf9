"""Attention of which only some rows are read, as in a model's last layer. The compiler puts it in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from ..tensors import TensorType
from .attention import Attention
from .base import Op
from .batching import TakeRows


@dataclass(frozen=True)
class TakenAttention(Op, name="taken_attention"):
    """`attention` and then `TakeRows`. All rows reach the cache, but only those of `indices` need attend."""

    attention: Attention
    scalars: ClassVar[tuple[str, ...]] = Attention.scalars
    optional: ClassVar[tuple[str, ...]] = Attention.optional

    @property
    def take(self) -> TakeRows:
        return TakeRows(self.attention.heads * self.attention.head_dim, self.attention.dtype)

    def inputs(self) -> dict[str, TensorType]:
        return self.attention.inputs() | {"indices": self.take.inputs()["indices"]}

    def outputs(self) -> dict[str, TensorType]:
        return self.attention.outputs() | self.take.outputs()

    def reference(self, indices: Tensor, **operands: Any) -> tuple[Tensor, Tensor]:
        out, cache = self.attention.reference(**operands)
        return self.take.reference(out, indices), cache
