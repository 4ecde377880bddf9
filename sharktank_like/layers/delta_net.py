"""A gated delta net, which stands where attention would and keeps a state of a fixed size."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .. import ops
from .base import Layer, Recurrent, SeededSize, Step
from .context import ModelContext
from .network import Branch
from .norms import RmsNorm
from .projection import Projection

#: These name the tensor of each operand that is a vector. The convolution is `[channels, taps]`, flattened.
VECTORS = {"conv": "ssm_conv1d.weight", "decay": "ssm_a.weight", "step_bias": "ssm_dt.bias"}


@dataclass(frozen=True)
class DeltaNet(Branch):
    layer: int
    hidden_size: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    #: Each value head's result passes through this norm.
    norm: RmsNorm
    #: GGUF files keep the value heads in another order, which `ops.DeltaNet` describes.
    tiled: bool = False

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def projections(self) -> tuple[Projection, Projection, Projection]:
        inner = self.value_heads * self.value_dim
        rates = dict.fromkeys(("ssm_beta", "ssm_alpha"), self.value_heads)
        return (
            Projection.in_block(
                self.layer, "ssm_in", self.hidden_size, {"attn_qkv": self.channels, "attn_gate": inner}, ()
            ),
            Projection.in_block(self.layer, "ssm_rates", self.hidden_size, rates, ()),
            Projection.in_block(self.layer, "ssm_out", inner, {"ssm_out": self.hidden_size}, ()),
        )

    def children(self) -> tuple[Layer, ...]:
        return *self.projections, self.norm

    def weights(self) -> dict[str, tuple[int, ...]]:
        sizes = zip(
            VECTORS.values(), (self.channels * self.taps, self.value_heads, self.value_heads), strict=True
        )
        return {f"blk.{self.layer}.{name}": (size,) for name, size in sizes}

    def axes(self) -> dict[str, tuple[int, ...]]:
        return {f"blk.{self.layer}.{VECTORS['conv']}": (self.channels, self.taps)}

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        sizes = {
            "ssm_out": SeededSize(blocks**-0.5),
            "ssm_a": SeededSize(-0.03),
            "ssm_conv1d": SeededSize(0.5, True),
        }
        return {f"blk.{self.layer}.{name}": size for name, size in sizes.items()}

    def state(self) -> tuple[int, Recurrent]:
        matrices = self.value_heads * self.key_dim * self.value_dim
        return self.layer, Recurrent(self.value_heads, self.value_dim, matrices + self.taps * self.channels)

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        in_proj, rates, out_proj = self.projections
        names = {operand: f"blk.{self.layer}.{name}" for operand, name in VECTORS.items()}
        conv, decay, step_bias = (model.dtype_of(name) for name in names.values())
        op = ops.DeltaNet(
            self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.taps,
            model.layout.places[self.layer].layers, model.numerics.page_size, model.numerics.dtype,
            self.norm.setting(model), (conv, decay, step_bias), self.tiled,
        )  # fmt: skip
        out = model.apply_with_state(
            f"blk.{self.layer}.delta_net", op, step, self.layer,
            qkvz=in_proj(model, step, x, norm), ba=rates(model, step, x, norm), norm=self.norm.weight(model),
            **{operand: model.parameter(name) for operand, name in names.items()},
        )  # fmt: skip
        return out_proj(model, step, out, residual=residual)
