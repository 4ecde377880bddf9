"""Norms. Most run inside the op that reads their result."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .. import ops
from ..tensor_names import BIAS, WEIGHT
from .base import Layer, SeededSize
from .context import ModelContext


@dataclass(frozen=True)
class RmsNorm(Layer):
    name: str
    size: int
    eps: float
    seeded_gain: float = 1.0

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {self.name + WEIGHT: (self.size,)}

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        return {self.name: SeededSize(self.seeded_gain)}

    def setting(self, model: ModelContext) -> ops.Norm:
        """Describes this norm to an op that fuses it."""
        return ops.Norm(self.eps, model.dtype_of(self.name + WEIGHT))

    def weight(self, model: ModelContext) -> Tensor:
        return model.parameter(self.name + WEIGHT)

    def __call__(self, model: ModelContext, x: Tensor) -> Tensor:
        op = ops.AddNorm(self.size, model.numerics.dtype, self.setting(model), has_residual=False)
        return model.apply(self.name, op, x=x, norm=self.weight(model))


@dataclass(frozen=True)
class LayerNorm(Layer):
    name: str
    size: int
    eps: float

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {self.name + WEIGHT: (self.size,), self.name + BIAS: (self.size,)}

    def __call__(self, model: ModelContext, x: Tensor) -> Tensor:
        weight, bias = (model.parameter(self.name + suffix) for suffix in (WEIGHT, BIAS))
        op = ops.LayerNorm(
            self.size, model.numerics.dtype, ops.Norm(self.eps, model.dtype_of(self.name + WEIGHT))
        )
        return model.apply(self.name, op, x=x, norm=weight, bias=bias.to(weight.dtype))
