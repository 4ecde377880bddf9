"""The embedding lookup."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from ..formats import WeightFormat
from ..tensors import DTYPES, TensorType
from .base import Op
from .batching import ROW_TABLE, ROWS, TOKEN


@dataclass(frozen=True)
class Embedding(Op, name="embedding"):
    """Each row's token as a vector, times `multiplier`. The table is wide, or fp8 with a scale per row."""

    vocab_size: int
    width: int
    format: WeightFormat
    dtype: str
    multiplier: float = 1.0
    optional: ClassVar[tuple[str, ...]] = ("scale",)

    def inputs(self) -> dict[str, TensorType]:
        types = {"rows": ROW_TABLE, "weight": self.format.codes_type(self.vocab_size, self.width)}
        if self.format.scaling != "none":
            types["scale"] = TensorType((self.vocab_size, 1), "f32")
        return types

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), self.dtype)}

    def reference(self, rows: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
        tokens = rows[:, TOKEN].long()
        vectors = F.embedding(tokens, weight).float()
        if scale is not None:
            vectors = vectors * F.embedding(tokens, scale)
        return (vectors * self.multiplier).to(DTYPES[self.dtype])
