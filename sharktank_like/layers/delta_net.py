"""A gated delta net, which stands where attention would and keeps a state of a fixed size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .. import ops
from .base import Layer, Recurrent, Step
from .network import Branch
from .norms import RmsNorm
from .projection import Projection

if TYPE_CHECKING:
    from ..model.transformer import Transformer

#: The names of its vectors, by operand. The convolution is `[channels, taps]`, flattened.
VECTORS = {"conv": "ssm_conv1d.weight", "decay": "ssm_a.weight", "step_bias": "ssm_dt.bias"}


@dataclass(frozen=True)
class DeltaNet(Branch):
    layer: int
    width: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    #: For each value head's result.
    norm: RmsNorm
    #: See `ops.DeltaNet`.
    tiled: bool = False

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def projections(self) -> tuple[Projection, Projection, Projection]:
        inner, rates = (
            self.value_heads * self.value_dim,
            dict.fromkeys(("ssm_beta", "ssm_alpha"), self.value_heads),
        )
        return (
            Projection.in_block(
                self.layer, "ssm_in", self.width, {"attn_qkv": self.channels, "attn_gate": inner}, ()
            ),
            Projection.in_block(self.layer, "ssm_rates", self.width, rates, ()),
            Projection.in_block(self.layer, "ssm_out", inner, {"ssm_out": self.width}, ()),
        )

    def parts(self) -> tuple[Layer, ...]:
        return *self.projections, self.norm

    def weights(self) -> dict[str, tuple[int, ...]]:
        sizes = zip(
            VECTORS.values(), (self.channels * self.taps, self.value_heads, self.value_heads), strict=True
        )
        return {f"blk.{self.layer}.{name}": (size,) for name, size in sizes}

    def state(self) -> tuple[int, Recurrent]:
        matrices = self.value_heads * self.key_dim * self.value_dim
        return self.layer, Recurrent(self.value_heads, self.value_dim, matrices + self.taps * self.channels)

    def __call__(
        self, model: Transformer, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        first, rates, last = self.projections
        names = {operand: f"blk.{self.layer}.{name}" for operand, name in VECTORS.items()}
        conv, decay, step_bias = (model.checkpoint.tensors[name].type.dtype for name in names.values())
        op = ops.DeltaNet(
            self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.taps,
            model.layout.places[self.layer].layers, model.numerics.page_size, model.numerics.dtype,
            self.norm.setting(model), (conv, decay, step_bias), self.tiled,
        )  # fmt: skip
        out = model.apply_with_state(
            f"blk.{self.layer}.delta_net", op, step, self.layer,
            qkvz=first(model, step, x, norm), ba=rates(model, step, x, norm), norm=self.norm.weight(model),
            **{operand: model.parameter(name) for operand, name in names.items()},
        )  # fmt: skip
        return last(model, step, out, residual=residual)
