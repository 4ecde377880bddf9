"""The table of token vectors."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .. import ops
from ..tensor_names import WEIGHT
from .base import Layer, MatrixTraits, Step
from .context import ModelContext


@dataclass(frozen=True)
class Embedding(Layer):
    name: str
    vocab_size: int
    hidden_size: int
    multiplier: float = 1.0

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {self.name + WEIGHT: (self.vocab_size, self.hidden_size)}

    def matrix_traits(self) -> dict[str, MatrixTraits]:
        return {self.name: MatrixTraits(is_embedding=True)}

    def __call__(self, model: ModelContext, step: Step) -> Tensor:
        x = self.of_tokens(model, step)
        return step.pictures.put(x, 0) if step.pictures else x

    def of_tokens(self, model: ModelContext, step: Step) -> Tensor:
        form = model.weight_format(self.name)
        op = ops.Embedding(self.vocab_size, self.hidden_size, form, model.numerics.dtype, self.multiplier)
        return model.apply(self.name, op, rows=step.rows, **model.matrix(self.name))
