"""The embedding lookup."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import WeightFormat
from ..formats.grouped import TILE
from ..tensors import DTYPES, TensorType
from .base import Op
from .batching import ROW_TABLE, ROWS, TOKEN


@dataclass(frozen=True)
class Embedding(Op, name="embedding"):
    """Each row's token as a vector, times `multiplier`. The table is wide, in groups, or fp8 by rows."""

    vocab_size: int
    width: int
    format: WeightFormat
    dtype: str
    multiplier: float = 1.0
    optional: ClassVar[tuple[str, ...]] = ("scale",)

    def inputs(self) -> dict[str, TensorType]:
        types = {"rows": ROW_TABLE, "weight": self.format.codes_type(self.vocab_size, self.width)}
        if self.format.scaling != "none":
            types["scale"] = self.format.scale_type(self.vocab_size, self.width)
        return types

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), self.dtype)}

    def reference(self, rows: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
        tokens = rows[:, TOKEN].long()
        if scale is None:
            vectors = F.embedding(tokens, weight).float()
        elif self.format.group:
            tiles = self.format.dequantize(*(F.embedding(tokens // TILE, table) for table in (weight, scale)))
            vectors = F.embedding(
                TILE * torch.arange(tokens.shape[0], device=rows.device) + tokens % TILE, tiles
            )
        else:
            vectors = F.embedding(tokens, weight).float() * F.embedding(tokens, scale)
        return (vectors * self.multiplier).to(DTYPES[self.dtype])
