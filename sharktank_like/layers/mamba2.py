"""Mamba-2, which stands where attention would and keeps a state of a fixed size."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from .. import ops
from ..ops.mamba2 import Mamba2Shape
from ..tensor_names import WEIGHT
from .base import Layer, Recurrent, SeededSize, Step
from .context import ModelContext
from .network import Branch
from .norms import RmsNorm
from .projection import Projection


@dataclass(frozen=True)
class Mamba2(Branch, Mamba2Shape):
    layer: int
    hidden_size: int
    norm: RmsNorm
    #: These of "ssm_in", "ssm_conv1d" and "ssm_out" have a bias.
    biases: tuple[str, ...] = ()
    output_multiplier: float = 1.0

    @property
    def projections(self) -> tuple[Projection, Projection]:
        inner = {"ssm_in": self.row_width}
        output = Projection.in_block(
            self.layer, "ssm_out", self.width, {"ssm_out": self.hidden_size}, self.biases
        )
        return (
            Projection.in_block(self.layer, "ssm_in", self.hidden_size, inner, self.biases),
            replace(output, multiplier=self.output_multiplier),
        )

    @property
    def _vectors(self) -> dict[str, tuple[str, int]]:
        """The name and the size of each operand that is a vector."""
        vectors = {
            "conv": ("ssm_conv1d.weight", self.channels * self.taps),
            "decay": ("ssm_a.weight", self.heads),
            "step_bias": ("ssm_dt.bias", self.heads),
            "skip": ("ssm_d.weight", self.heads),
        }
        vectors |= {"conv_bias": ("ssm_conv1d.bias", self.channels)} if "ssm_conv1d" in self.biases else {}
        return {operand: (f"blk.{self.layer}.{name}", size) for operand, (name, size) in vectors.items()}

    def children(self) -> tuple[Layer, ...]:
        return *self.projections, self.norm

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {name: (size,) for name, size in self._vectors.values()}

    def axes(self) -> dict[str, tuple[int, ...]]:
        axes = {"conv": (self.channels, self.taps), "decay": (self.heads, 1), "skip": (self.heads, 1)}
        norm = {self.norm.name + WEIGHT: (self.groups, self.width // self.groups)}
        return {**norm, **{self._vectors[operand][0]: shape for operand, shape in axes.items()}}

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        sizes = {
            "ssm_out": SeededSize(blocks**-0.5),
            "ssm_a": SeededSize(-0.03),
            "ssm_conv1d": SeededSize(0.5, True),
        }
        return {f"blk.{self.layer}.{name}": size for name, size in sizes.items()}

    def state(self) -> tuple[int, Recurrent]:
        return self.layer, Recurrent(self.heads, self.head_dim, self.state_elements)

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        in_proj, out_proj = self.projections
        names = {operand: name for operand, (name, _) in self._vectors.items()}
        op = ops.Mamba2(
            self.heads, self.head_dim, self.groups, self.state_size, self.taps,
            model.layout.places[self.layer].layers, model.numerics.page_size, model.numerics.dtype,
            self.norm.setting(model), **{operand: model.dtype_of(name) for operand, name in names.items()},
        )  # fmt: skip
        out = model.apply_with_state(
            f"blk.{self.layer}.mamba2", op, step, self.layer,
            x=in_proj(model, step, x, norm), norm=self.norm.weight(model),
            **{operand: model.parameter(name) for operand, name in names.items()},
        )  # fmt: skip
        return out_proj(model, step, out, residual=residual)
