"""What a step needs if some of its rows stand for pictures."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import Dim, TensorType
from .base import Op
from .batching import ROWS

#: A row's place: one more than its index among the step's features, or 0 for text. Then how far its RoPE
#: position is from its position in the cache, on each of three axes.
FEATURE, FIRST_AXIS = 0, 1
PLACE_FIELDS = 4
PLACES = TensorType((ROWS, PLACE_FIELDS), "i32")


@dataclass(frozen=True)
class PutFeatures(Op, name="put_features"):
    """A picture's row has `levels` vectors. That of level 0 replaces `x`, and a later one is added to it."""

    width: int
    levels: int
    dtype: str
    scalars: ClassVar[tuple[str, ...]] = ("level",)

    def inputs(self) -> dict[str, TensorType]:
        features = TensorType((Dim("features"), self.levels * self.width), self.dtype)
        return {"x": self.outputs()["out"], "features": features, "places": PLACES}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), self.dtype)}

    def reference(self, x: Tensor, features: Tensor, places: Tensor, level: int) -> Tensor:
        index = places[:, FEATURE] - 1
        own = F.embedding(index.clamp(min=0) * self.levels + level, features.view(-1, self.width)).float()
        kept = torch.where(torch.zeros_like(index[:, None]) + level > 0, x.float(), 0.0)
        return torch.where(index[:, None] < 0, x.float(), kept + own).to(x.dtype)
