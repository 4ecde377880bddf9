"""Linear layers with their norm, gate, adapter and residual."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor

from ..formats import CODED, WeightFormat, saturate
from ..formats.grouped import CHUNK
from ..tensors import DTYPES, Dim, TensorType
from .base import Op
from .batching import ADAPTER, ROW_TABLE, ROWS

#: The most matrices that the kernels take in one op.
MOST_MATRICES = 3
#: The squared ReLU needs no second matrix: it is a product that gates itself.
RELU2 = "relu2"


@dataclass(frozen=True)
class Norm:
    """An RMS norm over the last axis, in f32, with a weight stored as `dtype`."""

    eps: float
    dtype: str

    def apply(self, x: Tensor, weight: Tensor) -> Tensor:
        x = x.float()
        if isinstance(x, FakeTensor) and x.ndim == 2:
            # IREE fuses a plain mean with what follows, and then needs more shared memory than Vulkan grants.
            mean = torch.bmm(x[:, None], x[:, :, None])[:, 0] / x.shape[1]
        else:
            mean = (x * x).mean(-1, keepdim=True)
        return x * torch.rsqrt(mean + self.eps) * weight.float()


def gated(gate: str, first: Tensor, second: Tensor, limit: float = 0.0, slope: float = 1.0) -> Tensor:
    """With a `limit` both are clamped, the sigmoid has a `slope`, and one is added to `second`."""
    if limit:
        first = first.clamp(max=limit)
        return first * torch.sigmoid(slope * first) * (second.clamp(-limit, limit) + 1)
    if gate == RELU2:
        return first.relu() * second
    if gate == "silu":
        return F.silu(first) * second
    return F.gelu(first, approximate="none" if gate == "gelu" else "tanh") * second


def rounded_input(
    x: Tensor, form: WeightFormat, dtype: str, scale: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """What a matrix in `form` is multiplied with, in f32, and its scale if it is fp8 codes."""
    if form.activations == "wide":
        return x.to(DTYPES[dtype]).float(), None
    if form.activations == "int8":
        chunks = x.unflatten(-1, (-1, CHUNK))
        step = chunks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return ((chunks / step).round() * step).flatten(-2), None
    if scale is None:
        scale = CODED[form.storage].scale_for(x.abs().amax(-1, keepdim=True), pow2=form.activations == "pow2")
    return saturate(x / scale, form.storage).float(), scale


@dataclass(frozen=True)
class Linear(Op, name="linear"):
    """Norm, then one or more matrices on the same input, then biases, adapter delta, gate and residual.

    The products are concatenated, or with `gate` ("silu", "gelu", "gelu_tanh") the first gates the second.
    Sums are in f32. The matrices share one static input scale, and one order of columns.
    """

    in_features: int
    out_features: tuple[int, ...]
    format: WeightFormat
    dtype: str
    out_dtype: str
    norm: Norm | None = None
    #: The dtype of the biases, if there are any.
    bias: str | None = None
    gate: str | None = None
    residual: bool = False
    delta: bool = False
    #: This multiplies the result, before the residual is added.
    multiplier: float = 1.0
    #: Without a gate, the products may pass through this. It is `RELU2` or any kind of gate.
    activation: str | None = None
    optional: ClassVar[tuple[str, ...]] = (
        "norm",
        "input_scale",
        "order",
        "scale0",
        "bias0",
        "delta",
        "residual",
    )

    @property
    def width(self) -> int:
        return self.out_features[0] if self.gate else sum(self.out_features)

    @property
    def formats(self) -> tuple[WeightFormat, ...]:
        return (self.format,)

    def with_wide_inputs(self) -> Linear:
        """Returns the op that a GPU computes for a few rows, which it does not round to fp8."""
        return replace(self, format=replace(self.format, activations="wide"))

    def inputs(self) -> dict[str, TensorType]:
        types = {"x": TensorType((ROWS, self.in_features), self.dtype)}
        if self.norm:
            types["norm"] = TensorType((self.in_features,), self.norm.dtype)
        if self.format.activations == "static":
            types["input_scale"] = TensorType((), "f32")
        if self.format.reordered:
            types["order"] = TensorType((self.in_features,), "i32")
        for i, outputs in enumerate(self.out_features):
            types[f"weight{i}"] = self.format.codes_type(outputs, self.in_features)
            if self.format.scaling != "none":
                types[f"scale{i}"] = self.format.scale_type(outputs, self.in_features)
            if self.bias:
                types[f"bias{i}"] = TensorType((outputs,), self.bias)
        if self.delta:
            types["delta"] = TensorType((ROWS, sum(self.out_features)), "f32")
        if self.residual:
            types["residual"] = TensorType((ROWS, self.width), self.out_dtype)
        return types

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), self.out_dtype)}

    def normalized(self, operands: dict[str, Tensor]) -> Tensor:
        """The input of the matrices, in f32, before it is rounded."""
        return self.norm.apply(operands["x"], operands["norm"]) if self.norm else operands["x"].float()

    def reference(self, **operands: Tensor) -> Tensor:
        x = self.normalized(operands)
        if self.format.reordered:
            x = x.index_select(1, operands["order"])
        x, x_scale = rounded_input(x, self.format, self.dtype, operands.get("input_scale"))
        parts, start = [], 0
        for i, outputs in enumerate(self.out_features):
            part = self._product(x, operands[f"weight{i}"], operands.get(f"scale{i}"), outputs)
            if x_scale is not None:
                part = part * x_scale
            if self.bias:
                part = part + operands[f"bias{i}"].float()
            if self.delta:
                part = part + operands["delta"][:, start : start + outputs]
            parts.append(part)
            start += outputs
        out = gated(self.gate, parts[0], parts[1]) if self.gate else torch.cat(parts, dim=1)
        if self.activation:
            out = gated(self.activation, out, out if self.activation == RELU2 else torch.ones_like(out))
        if self.multiplier != 1:
            out = out * self.multiplier
        if self.residual:
            out = out + operands["residual"].float()
        return out.to(DTYPES[self.out_dtype])

    def _product(self, x: Tensor, weight: Tensor, scale: Tensor | None, outputs: int) -> Tensor:
        if self.format.group:
            return F.linear(x, self.format.dequantize(weight, scale)[:outputs])
        if scale is None or self.format.block:
            return F.linear(x, self.format.dequantize(weight, scale))
        return F.linear(x, self.format.stored.unpack(weight)) * scale.float().reshape(-1)


@dataclass(frozen=True)
class Join(Op, name="join"):
    """Concatenates or gates two results, for matrices whose formats keep them out of one `Linear`."""

    widths: tuple[int, int]
    dtype: str
    gate: str | None = None

    def inputs(self) -> dict[str, TensorType]:
        first, second = (TensorType((ROWS, width), self.dtype) for width in self.widths)
        return {"first": first, "second": second}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.widths[0] if self.gate else sum(self.widths)), self.dtype)}

    def reference(self, first: Tensor, second: Tensor) -> Tensor:
        if self.gate:
            return gated(self.gate, first.float(), second.float()).to(first.dtype)
        return torch.cat([first, second], dim=1)


@dataclass(frozen=True)
class AddNorm(Op, name="add_norm"):
    """`(residual + norm(x)) * scale`."""

    width: int
    dtype: str
    norm: Norm
    has_residual: bool = True
    #: The dtype of the scale, if there is one.
    scale: str | None = None
    optional: ClassVar[tuple[str, ...]] = ("residual", "scale")

    def inputs(self) -> dict[str, TensorType]:
        rows = TensorType((ROWS, self.width), self.dtype)
        types = {"x": rows, "norm": TensorType((self.width,), self.norm.dtype)}
        types |= {"residual": rows} if self.has_residual else {}
        return types | ({"scale": TensorType((1,), self.scale)} if self.scale else {})

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), self.dtype)}

    def reference(
        self, x: Tensor, norm: Tensor, residual: Tensor | None = None, scale: Tensor | None = None
    ) -> Tensor:
        total = self.norm.apply(x, norm) if residual is None else residual.float() + self.norm.apply(x, norm)
        return (total if scale is None else total * scale.float()).to(x.dtype)


#: The factors of all loaded adapters. `LoraDelta` describes the last axis.
ADAPTERS = TensorType((Dim("slots"), Dim("rank"), Dim("adapter_width")), "f32")


def adapters_type(width: int | None) -> TensorType:
    """Programs of format versions 1 and 2 fix the width."""
    return TensorType((*ADAPTERS.shape[:2], width), "f32") if width else ADAPTERS


@dataclass(frozen=True)
class LoraDelta(Op, name="lora_delta"):
    """What each row's adapter adds to the products of a `Linear`.

    `adapters[slot, rank]` holds, from `column` on and for each matrix in turn, a row of A and then a
    column of B with the adapter's scale folded in. Unused ranks are zero.
    """

    in_features: int
    out_features: tuple[int, ...]
    adapter_width: int | None
    dtype: str
    norm: Norm | None = None
    scalars: ClassVar[tuple[str, ...]] = ("column",)
    optional: ClassVar[tuple[str, ...]] = ("norm",)

    def inputs(self) -> dict[str, TensorType]:
        types = {
            "x": TensorType((ROWS, self.in_features), self.dtype),
            "rows": ROW_TABLE,
            "adapters": adapters_type(self.adapter_width),
        }
        if self.norm:
            types["norm"] = TensorType((self.in_features,), self.norm.dtype)
        return types

    def outputs(self) -> dict[str, TensorType]:
        return {"delta": TensorType((ROWS, sum(self.out_features)), "f32")}

    def reference(
        self, x: Tensor, rows: Tensor, adapters: Tensor, column: int, norm: Tensor | None = None
    ) -> Tensor:
        x = self.norm.apply(x, norm) if self.norm and norm is not None else x.float()
        slots, rank, _ = adapters.shape
        factors = adapters.flatten(0, 1)
        own = rows[:, ADAPTER, None] == torch.arange(slots * rank, device=x.device) // rank
        parts = []
        for outputs in self.out_features:
            a = factors.index_select(1, torch.arange(self.in_features, device=x.device) + column)
            b = factors.index_select(1, torch.arange(outputs, device=x.device) + (column + self.in_features))
            parts.append(torch.where(own, F.linear(x, a), 0.0) @ b)
            column = column + self.in_features + outputs
        return torch.cat(parts, dim=1)
