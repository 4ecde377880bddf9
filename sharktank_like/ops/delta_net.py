"""A gated delta net: attention whose memory is one matrix a head, however long the sequence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import DTYPES, Dim, TensorType
from .base import Op
from .batching import PAGE_LIST, ROW_TABLE, ROWS
from .linear import Norm
from .paging import indices
from .recurrence import RecurrentState


@dataclass(frozen=True)
class DeltaNet(Op, name="delta_net"):
    """A short causal convolution over q, k and v, then for each token and value head:

        S *= exp(decay * softplus(a + step_bias));  S += outer(k, sigmoid(b) * (v - k S));  out = q S

    q and k have unit length, q over the root of its size. The result is normed and gated by `silu(z)`.

    A page holds `S` as `[value_heads, key_dim, value_dim]`, by the rules of `recurrence.py`. Padding rows
    give zeros. The first `decode_rows` rows are each of another sequence, and no proposals.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    layers: int
    page_size: int
    dtype: str
    norm: Norm
    #: These are the dtypes of the convolution, the decay and the step's bias.
    vector_dtypes: tuple[str, str, str]
    #: Whether value head j has key head `j % key_heads`, as in GGUF. If not, neighbours share one.
    tiled: bool = False
    scalars: ClassVar[tuple[str, ...]] = ("layer", "decode_rows")

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.width

    @property
    def width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def cache_type(self) -> TensorType:
        page = self.layers * (self.width * self.key_dim + self.taps * self.channels)
        return TensorType((Dim("pool"), page), "f32")

    def inputs(self) -> dict[str, TensorType]:
        conv, decay, step_bias = self.vector_dtypes
        return {
            "qkvz": TensorType((ROWS, self.channels + self.width), self.dtype),
            "ba": TensorType((ROWS, 2 * self.value_heads), self.dtype),
            "conv": TensorType((self.channels * self.taps,), conv),
            "decay": TensorType((self.value_heads,), decay),
            "step_bias": TensorType((self.value_heads,), step_bias),
            "norm": TensorType((self.value_dim,), self.norm.dtype),
            "rows": ROW_TABLE,
            "pages": PAGE_LIST,
            "cache": self.cache_type,
        }

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.width), self.dtype), "cache": self.cache_type}

    def reference(self, layer: int, decode_rows: int, **operands: Tensor) -> tuple[Tensor, Tensor]:
        x, z = operands["qkvz"].float().split([self.channels, self.width], 1)
        b, a = operands["ba"].float().split(self.value_heads, 1)
        fades = (operands["decay"].float() * F.softplus(a + operands["step_bias"].float())).exp()
        state = RecurrentState(operands, layer, self.layers, self.page_size, self.taps, self.channels)
        out = state.recur(*self._heads(state.convolve(x, operands["conv"])), fades, b.sigmoid(), erases=True)
        out = self.norm.apply(out, operands["norm"]).flatten(1) * F.silu(z)
        return out.to(DTYPES[self.dtype]), state.store()

    def _heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q, k and v, each as `[rows, value_heads, size]`."""
        keys, v = F.silu(convolved).split([self.channels - self.width, self.width], 1)
        keys, heads = keys.unflatten(1, (2, self.key_heads, -1)), indices(self.value_heads, keys)
        keys = keys * torch.rsqrt((keys * keys).sum(-1, keepdim=True) + 1e-6)
        shared = heads % self.key_heads if self.tiled else heads // (self.value_heads // self.key_heads)
        keys = keys.index_select(2, shared)
        return keys[:, 0] * self.key_dim**-0.5, keys[:, 1], v.unflatten(1, (self.value_heads, -1))
