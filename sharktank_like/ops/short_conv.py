"""A short causal convolution between two gates, whose state is its last few inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..tensors import DTYPES, Dim, TensorType
from .base import Op
from .batching import PAGE_LIST, ROW_TABLE, ROWS
from .recurrence import RecurrentState


@dataclass(frozen=True)
class ShortConv(Op, name="short_conv"):
    """`C * convolve(B * x)`, where a row of the input is B, C and x. Each channel has its own taps.

    A page holds the latest `B * x`, as `recurrence.py` describes.
    """

    channels: int
    taps: int
    layers: int
    page_size: int
    dtype: str
    #: These are the dtypes of the operands of the same names.
    conv: str
    conv_bias: str | None = None
    scalars: ClassVar[tuple[str, ...]] = ("layer", "decode_rows")
    optional: ClassVar[tuple[str, ...]] = ("conv_bias",)

    @property
    def cache_type(self) -> TensorType:
        return TensorType((Dim("pool"), self.layers * self.taps * self.channels), "f32")

    def inputs(self) -> dict[str, TensorType]:
        types = {
            "x": TensorType((ROWS, 3 * self.channels), self.dtype),
            "conv": TensorType((self.channels * self.taps,), self.conv),
        }
        types |= {"conv_bias": TensorType((self.channels,), self.conv_bias)} if self.conv_bias else {}
        return types | {"rows": ROW_TABLE, "pages": PAGE_LIST, "cache": self.cache_type}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((ROWS, self.channels), self.dtype), "cache": self.cache_type}

    def reference(self, layer: int, decode_rows: int, **operands: Tensor) -> tuple[Tensor, Tensor]:
        b, c, x = operands["x"].float().split(self.channels, 1)
        state = RecurrentState(operands, layer, self.layers, self.page_size, self.taps, self.channels)
        out = c * state.convolve(b * x, operands["conv"], operands.get("conv_bias"))
        return torch.where(state.position[:, None] >= 0, out, 0.0).to(DTYPES[self.dtype]), state.store()
