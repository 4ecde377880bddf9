"""Mamba-2: a state space whose memory is one matrix a head, however long the sequence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from ..tensors import DTYPES, Dim, TensorType
from .base import Op
from .batching import PAGE_LIST, ROW_TABLE, ROWS
from .linear import Norm
from .paging import indices
from .recurrence import RecurrentState


@dataclass(frozen=True)
class Mamba2Shape:
    heads: int
    head_dim: int
    #: The heads of a group share B and C, and are normed together.
    groups: int
    state_size: int
    taps: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        return self.width + 2 * self.groups * self.state_size

    @property
    def row_width(self) -> int:
        return self.width + self.channels + self.heads

    @property
    def state_elements(self) -> int:
        return self.width * self.state_size + self.taps * self.channels


@dataclass(frozen=True)
class Mamba2(Op, Mamba2Shape, name="mamba2"):
    """A row of the input is z, x, B, C and a. After a short causal convolution and SiLU over x, B and C:

        dt = softplus(a + step_bias);  S = exp(decay * dt) * S + outer(B, dt * x);  out = C S + skip * x

    for each token and head. The heads of a group share B and C. The result is gated by `silu(z)`, and then
    each group is normed. A page holds `S` as `[heads, state_size, head_dim]`: see `recurrence.py`.
    """

    layers: int
    page_size: int
    dtype: str
    norm: Norm
    #: These are the dtypes of the operands of the same names.
    conv: str
    decay: str
    step_bias: str
    skip: str
    conv_bias: str | None = None
    scalars: ClassVar[tuple[str, ...]] = ("layer", "decode_rows")
    optional: ClassVar[tuple[str, ...]] = ("conv_bias",)

    @property
    def cache_type(self) -> TensorType:
        return TensorType((Dim("pool"), self.layers * self.state_elements), "f32")

    def inputs(self) -> dict[str, TensorType]:
        types = {
            "x": TensorType((ROWS, self.row_width), self.dtype),
            "conv": TensorType((self.channels * self.taps,), self.conv),
            "decay": TensorType((self.heads,), self.decay),
            "step_bias": TensorType((self.heads,), self.step_bias),
            "skip": TensorType((self.heads,), self.skip),
            "norm": TensorType((self.width,), self.norm.dtype),
        }
        types |= {"conv_bias": TensorType((self.channels,), self.conv_bias)} if self.conv_bias else {}
        return types | {"rows": ROW_TABLE, "pages": PAGE_LIST, "cache": self.cache_type}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), self.dtype), "cache": self.cache_type}

    def reference(self, layer: int, decode_rows: int, **operands: Tensor) -> tuple[Tensor, Tensor]:
        z, x, a = operands["x"].float().split([self.width, self.channels, self.heads], 1)
        state = RecurrentState(operands, layer, self.layers, self.page_size, self.taps, self.channels)
        convolved = F.silu(state.convolve(x, operands["conv"], operands.get("conv_bias")))
        x, keys = convolved.split([self.width, self.channels - self.width], 1)
        x, groups = x.unflatten(1, (self.heads, -1)), indices(self.heads, x) // (self.heads // self.groups)
        keys = keys.unflatten(1, (2, self.groups, -1)).index_select(2, groups)
        steps = F.softplus(a + operands["step_bias"].float())
        fades = (operands["decay"].float() * steps).exp()
        out = state.recur(keys[:, 1], keys[:, 0], x, fades, steps, erases=False)
        out = (out + operands["skip"].float()[:, None] * x).flatten(1) * F.silu(z)
        out = self.norm.apply(out.unflatten(1, (self.groups, -1)), operands["norm"].view(self.groups, -1))
        # For Metal, IREE cannot compile a `where` that follows this norm.
        return (out.flatten(1) * (state.position[:, None] >= 0)).to(DTYPES[self.dtype]), state.store()
