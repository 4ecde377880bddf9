"""Small ops on each row, for the few families that need them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..tensors import TensorType
from .base import Op
from .batching import ROWS
from .linear import Norm, gated


@dataclass(frozen=True)
class LayerNorm(Op, name="layer_norm"):
    """`F.layer_norm` in f32, with a weight and a bias that are both stored as `norm` says."""

    width: int
    dtype: str
    norm: Norm

    def inputs(self) -> dict[str, TensorType]:
        vector = TensorType((self.width,), self.norm.dtype)
        return {"x": self.outputs()["out"], "norm": vector, "bias": vector}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), self.dtype)}

    def reference(self, x: Tensor, norm: Tensor, bias: Tensor) -> Tensor:
        centered = x.float() - x.float().mean(-1, keepdim=True)
        return (self.norm.apply(centered, norm) + bias.float()).to(x.dtype)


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


@dataclass(frozen=True)
class GateInput(Op, name="gate_input"):
    """`gate(x) * (norm(projected) + embedded) / sqrt(2)`, with one layer's `width` columns of those two."""

    width: int
    layers: int
    dtype: str
    norm: Norm
    gate: str
    scalars: ClassVar[tuple[str, ...]] = ("layer",)

    def inputs(self) -> dict[str, TensorType]:
        every, norm = TensorType((ROWS, self.layers * self.width), self.dtype), self.norm.dtype
        own = {"x": self.outputs()["out"], "norm": TensorType((self.width,), norm)}
        return own | {"projected": every, "embedded": every}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), self.dtype)}

    def reference(self, x: Tensor, norm: Tensor, projected: Tensor, embedded: Tensor, layer: int) -> Tensor:
        columns = layer * self.width + torch.arange(self.width, device=x.device)
        mixed = self.norm.apply(projected.index_select(1, columns), norm) + embedded.index_select(1, columns)
        return gated(self.gate, x.float(), mixed * 0.5**0.5).to(x.dtype)


@dataclass(frozen=True)
class SoftCap(Op, name="soft_cap"):
    """`cap * tanh(x / cap)`, or NaN for an infinity."""

    width: int
    cap: float

    def inputs(self) -> dict[str, TensorType]:
        return {"x": self.outputs()["out"]}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), "f32")}

    def reference(self, x: Tensor) -> Tensor:
        return self.cap * (x / self.cap).tanh() + (x - x)
