"""Small ops on each row, for the few families that need them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..tensors import TensorType
from .base import Op
from .batching import ROWS
from .linear import Norm


@dataclass(frozen=True)
class NormQk(Op, name="norm_qk"):
    """One norm over all of q and one over all of k. v stays as it is."""

    widths: tuple[int, int, int]
    dtype: str
    norm: Norm

    def inputs(self) -> dict[str, TensorType]:
        q_norm, k_norm = (TensorType((width,), self.norm.dtype) for width in self.widths[:2])
        return {"x": self.outputs()["out"], "q_norm": q_norm, "k_norm": k_norm}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, sum(self.widths)), self.dtype)}

    def reference(self, x: Tensor, q_norm: Tensor, k_norm: Tensor) -> Tensor:
        q, k, v = x.split(list(self.widths), 1)
        return torch.cat(
            [self.norm.apply(q, q_norm).to(x.dtype), self.norm.apply(k, k_norm).to(x.dtype), v], 1
        )


@dataclass(frozen=True)
class AddGated(Op, name="add_gated"):
    """`residual + sigmoid(gate) * x`, with one gate for each row."""

    width: int
    dtype: str

    def inputs(self) -> dict[str, TensorType]:
        rows = self.outputs()["out"]
        return {"x": rows, "gate": TensorType((ROWS, 1), "f32"), "residual": rows}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), self.dtype)}

    def reference(self, x: Tensor, gate: Tensor, residual: Tensor) -> Tensor:
        return (residual.float() + gate.sigmoid() * x.float()).to(x.dtype)
