"""The table of token vectors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .. import ops
from .base import WEIGHT, Layer, Step

if TYPE_CHECKING:
    from ..model.transformer import Transformer


@dataclass(frozen=True)
class Embedding(Layer):
    name: str
    vocab_size: int
    width: int
    multiplier: float = 1.0

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {self.name + WEIGHT: (self.vocab_size, self.width)}

    def __call__(self, model: Transformer, step: Step) -> Tensor:
        form = model.checkpoint.weight_format(self.name)
        op = ops.Embedding(self.vocab_size, self.width, form, model.numerics.dtype, self.multiplier)
        return model.apply(self.name, op, rows=step.rows, **model.matrix(self.name))
