"""Per-layer embeddings: a vector for each token and block, which gates a small branch of that block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .. import ops
from .base import Step
from .embedding import Embedding
from .network import Branch
from .norms import RmsNorm
from .projection import Matrix, Projection

if TYPE_CHECKING:
    from ..model.transformer import Transformer


@dataclass(frozen=True)
class EmbeddingWithLayerInputs(Embedding):
    """Leaves the blocks, in the step, a projection of the token's vector and its row of a second table."""

    layers: int = 0
    size: int = 0

    def parts(self) -> tuple[Projection, Embedding]:
        all_layers = Matrix(f"{self.name}_proj", self.layers * self.size)
        return (
            Projection(all_layers.name, self.width, (all_layers,), multiplier=self.width**-0.5),
            Embedding(f"{self.name}_per_layer", self.vocab_size, all_layers.outputs, self.size**0.5),
        )

    def __call__(self, model: Transformer, step: Step) -> Tensor:
        x, (projection, table) = super().__call__(model, step), self.parts()
        step.layer_inputs = {"projected": projection(model, step, x), "embedded": table(model, step)}
        return x


@dataclass(frozen=True)
class LayerInput(Branch):
    layer: int
    layers: int
    width: int
    #: Of the projected part. All blocks share it.
    norm: RmsNorm
    activation: str

    def parts(self) -> tuple[Projection, RmsNorm, Projection]:
        return (
            Projection.in_block(self.layer, "inp_gate", self.width, {"inp_gate": self.norm.size}, ()),
            self.norm,
            Projection.in_block(self.layer, "proj", self.norm.size, {"proj": self.width}, ()),
        )

    def __call__(
        self, model: Transformer, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        gate, own, out = self.parts()
        op = ops.GateInput(own.size, self.layers, model.numerics.dtype, own.setting(model), self.activation)
        given = {"x": gate(model, step, x, norm), "norm": own.weight(model), **step.layer_inputs}
        y = model.apply(f"blk.{self.layer}.layer_input", op, **given, layer=self.layer)
        return out(model, step, y, residual=residual)
