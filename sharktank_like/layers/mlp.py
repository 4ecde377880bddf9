"""The gated feed-forward layer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from ..tensor_names import DOWN, GATE_UP
from .base import SeededSize, Step
from .context import ModelContext
from .network import Branch
from .norms import RmsNorm
from .projection import Projection


@dataclass(frozen=True)
class GatedMlp(Branch):
    layer: int
    hidden_size: int
    intermediate_size: int
    #: The gate's activation is "silu" or "gelu_tanh".
    activation: str
    #: These linears have a bias. They are named like "ffn_up".
    biases: tuple[str, ...] = ()
    #: The names of its matrices end in this, so that a block can have two MLPs.
    suffix: str = ""
    output_multiplier: float = 1.0

    def children(self) -> tuple[Projection, Projection]:
        def projection(name: str, inputs: int, linears: tuple[str, ...], outputs: int) -> Projection:
            sizes = {linear + self.suffix: outputs for linear in linears}
            return Projection.in_block(self.layer, name + self.suffix, inputs, sizes, self.biases)

        gate_up = projection("ffn_gate_up", self.hidden_size, GATE_UP, self.intermediate_size)
        down = projection("ffn_down", self.intermediate_size, DOWN, self.hidden_size)
        return replace(gate_up, gate=self.activation), replace(down, multiplier=self.output_multiplier)

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        return {self.children()[1].name: SeededSize(blocks**-0.5)}

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        gate_up, down = self.children()
        return down(model, step, gate_up(model, step, x, norm), residual=residual)
