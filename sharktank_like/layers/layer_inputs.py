"""Per-layer embeddings: a vector for each token and block, which gates a small branch of that block."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .. import ops
from .base import Step
from .context import ModelContext
from .embedding import Embedding
from .network import Branch
from .norms import RmsNorm
from .projection import Matrix, Projection


@dataclass(frozen=True)
class EmbeddingWithLayerInputs(Embedding):
    """Also leaves two tensors for the blocks: a projection of each token's vector, and a second embedding."""

    layers: int = 0
    size: int = 0

    def children(self) -> tuple[Projection, Embedding]:
        all_layers = Matrix(f"{self.name}_proj", self.layers * self.size)
        return (
            Projection(all_layers.name, self.hidden_size, (all_layers,), multiplier=self.hidden_size**-0.5),
            Embedding(f"{self.name}_per_layer", self.vocab_size, all_layers.outputs, self.size**0.5),
        )

    def __call__(self, model: ModelContext, step: Step) -> Tensor:
        x, (projection, table) = super().__call__(model, step), self.children()
        step.extras |= {"projected": projection(model, step, x), "embedded": table.of_tokens(model, step)}
        return x


@dataclass(frozen=True)
class LayerInput(Branch):
    layer: int
    layers: int
    hidden_size: int
    #: All blocks share this norm, which applies to the projected vector.
    norm: RmsNorm
    activation: str

    def children(self) -> tuple[Projection, RmsNorm, Projection]:
        return (
            Projection.in_block(self.layer, "inp_gate", self.hidden_size, {"inp_gate": self.norm.size}, ()),
            self.norm,
            Projection.in_block(self.layer, "proj", self.norm.size, {"proj": self.hidden_size}, ()),
        )

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        gate, own, out = self.children()
        op = ops.GateInput(own.size, self.layers, model.numerics.dtype, own.setting(model), self.activation)
        given = {"x": gate(model, step, x, norm), "norm": own.weight(model)}
        given |= {name: step.extras[name] for name in ("projected", "embedded")}
        y = model.apply(f"blk.{self.layer}.layer_input", op, **given, layer=self.layer)
        return out(model, step, y, residual=residual)
