"""Norms. Most run inside the op that reads their result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .. import ops
from .base import WEIGHT, Layer

if TYPE_CHECKING:
    from ..model.transformer import Transformer


@dataclass(frozen=True)
class RmsNorm(Layer):
    name: str
    size: int
    eps: float

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {self.name + WEIGHT: (self.size,)}

    def setting(self, model: Transformer) -> ops.Norm:
        return ops.Norm(self.eps, model.checkpoint.tensors[self.name + WEIGHT].type.dtype)

    def weight(self, model: Transformer) -> Tensor:
        return model.parameter(self.name + WEIGHT)

    def __call__(self, model: Transformer, x: Tensor) -> Tensor:
        op = ops.AddNorm(self.size, model.numerics.dtype, self.setting(model), has_residual=False)
        return op(x=x, norm=self.weight(model))
