"""A gated short convolution, which stands where attention would. Its state is its last few inputs."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .. import ops
from ..tensor_names import BIAS, WEIGHT
from .base import Recurrent, SeededSize, Step
from .context import ModelContext
from .network import Branch
from .norms import RmsNorm
from .projection import Matrix, Projection


@dataclass(frozen=True)
class ShortConv(Branch):
    layer: int
    hidden_size: int
    taps: int
    #: The convolution and both linears have biases, or none of them has.
    biased: bool = False

    @property
    def conv(self) -> str:
        return f"blk.{self.layer}.shortconv.conv"

    def children(self) -> tuple[Projection, Projection]:
        def projection(name: str, outputs: int) -> Projection:
            matrix = Matrix(f"blk.{self.layer}.shortconv.{name}", outputs, self.biased)
            return Projection(matrix.name, self.hidden_size, (matrix,))

        return projection("in_proj", 3 * self.hidden_size), projection("out_proj", self.hidden_size)

    def weights(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {self.conv + WEIGHT: (self.hidden_size * self.taps,)}
        return shapes | ({self.conv + BIAS: (self.hidden_size,)} if self.biased else {})

    def axes(self) -> dict[str, tuple[int, ...]]:
        return {self.conv + WEIGHT: (self.hidden_size, self.taps)}

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        return {self.conv: SeededSize(0.5, True), self.children()[1].name: SeededSize(blocks**-0.5)}

    def state(self) -> tuple[int, Recurrent]:
        return self.layer, Recurrent(self.taps, self.hidden_size, self.taps * self.hidden_size)

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        in_proj, out_proj = self.children()
        names = {"conv": self.conv + WEIGHT} | ({"conv_bias": self.conv + BIAS} if self.biased else {})
        op = ops.ShortConv(
            self.hidden_size, self.taps, model.layout.places[self.layer].layers, model.numerics.page_size,
            model.numerics.dtype, **{operand: model.dtype_of(name) for operand, name in names.items()},
        )  # fmt: skip
        out = model.apply_with_state(
            self.conv, op, step, self.layer, x=in_proj(model, step, x, norm),
            **{operand: model.parameter(name) for operand, name in names.items()},
        )  # fmt: skip
        return out_proj(model, step, out, residual=residual)
