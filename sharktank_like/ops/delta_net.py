"""A gated delta net: attention whose memory is one matrix a head, however long the sequence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor

from ..tensors import DTYPES, Dim, TensorType
from .base import Op
from .batching import EXTENT, FIRST_PAGE, PAGE_LIST, POSITION, ROW_TABLE, ROWS
from .linear import Norm


@dataclass(frozen=True)
class DeltaNet(Op, name="delta_net"):
    """A short causal convolution over q, k and v, then for each token and value head:

        S *= exp(decay * softplus(a + step_bias));  S += outer(k, sigmoid(b) * (v - k S));  out = q S

    q and k have unit length, q over the root of its size. The result is normed and gated by `silu(z)`.

    A page holds, for each layer, what the last token computed in it left: `S` as `[value_heads, key_dim,
    value_dim]`, then its latest inputs as `[taps, channels]`, each at its position modulo `taps`. So a full
    page is a snapshot, and no position can be computed twice. Proposals leave nothing there, so a step
    has all of a sequence's. Padding rows give zeros. The first `decode_rows` rows are each of another
    sequence, and no proposals.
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
    portable: ClassVar[bool] = False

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
        cache, (x, z) = operands["cache"], operands["qkvz"].float().split([self.channels, self.width], 1)
        if isinstance(x, FakeTensor):
            # A trace has no loops. tank refuses to compile this body, and another compiler gives NaN.
            return (z * torch.nan).to(DTYPES[self.dtype]), cache.view(-1).view(cache.shape)
        pages, size, held = (
            operands["pages"].tolist(),
            self.page_size,
            cache.view(len(cache), self.layers, -1),
        )
        states = held[:, layer, : self.width * self.key_dim].unflatten(1, (-1, self.key_dim, self.value_dim))
        inputs = held[:, layer, self.width * self.key_dim :].unflatten(1, (self.taps, -1))
        b, a = operands["ba"].float().chunk(2, 1)
        fades = (operands["decay"].float() * F.softplus(a + operands["step_bias"].float())).exp()
        out, taps = (
            z.new_zeros(len(z), self.value_heads, self.value_dim),
            operands["conv"].float().view(-1, self.taps).T,
        )
        for row, fields in enumerate(operands["rows"].tolist()):
            if (position := fields[POSITION]) < 0:
                continue
            own, known = pages[fields[FIRST_PAGE] :], fields[EXTENT]
            if position < known:
                inputs[own[position // size], position % self.taps] = x[row]
            seen = [
                inputs[own[at // size], at % self.taps] if at < known else x[row - position + at]
                for at in range(position, max(position - self.taps, -1), -1)
            ]
            q, k, v = self._heads(sum(taps[-1 - age] * values for age, values in enumerate(seen)))
            if position <= known:
                state = states[own[(position - 1) // size]] if position else 0 * k.mT * v
            state = state * fades[row, :, None, None]
            state = state + k.mT * (b[row, :, None, None].sigmoid() * (v - k @ state))
            out[row] = (q @ state)[:, 0]
            if position < known:
                states[own[position // size]] = state
        return (self.norm.apply(out, operands["norm"]).flatten(1) * F.silu(z)).to(DTYPES[self.dtype]), cache

    def _heads(self, convolved: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v of one token, each as a row for each value head."""
        keys, v = F.silu(torch.as_tensor(convolved)).split([self.channels - self.width, self.width])
        keys, group = keys.view(2, self.key_heads, 1, -1), self.value_heads // self.key_heads
        keys = keys * torch.rsqrt(keys.square().sum(-1, keepdim=True) + 1e-6)
        q, k = keys.repeat(1, group, 1, 1) if self.tiled else keys.repeat_interleave(group, 1)
        return q * self.key_dim**-0.5, k, v.view(self.value_heads, 1, -1)
