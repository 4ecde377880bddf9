"""The feed-forward layer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from ..ops import RELU2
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
    #: The gate's activation is "silu" or "gelu_tanh". With "relu2", up gates itself and there is no gate.
    activation: str
    #: These linears have a bias. They are named like "ffn_up".
    biases: tuple[str, ...] = ()
    #: The names of its matrices end in this, so that a block can have two MLPs.
    suffix: str = ""
    output_multiplier: float = 1.0

    def children(self) -> tuple[Projection, Projection]:
        def projection(name: str, linears: tuple[str, ...], inputs: int, outputs: int) -> Projection:
            sizes = {linear + self.suffix: outputs for linear in linears}
            return Projection.in_block(self.layer, name + self.suffix, inputs, sizes, self.biases)

        sizes = self.hidden_size, self.intermediate_size
        if self.activation == RELU2:
            first = replace(projection("ffn_up", GATE_UP[1:], *sizes), activation=RELU2)
        else:
            first = replace(projection("ffn_gate_up", GATE_UP, *sizes), gate=self.activation)
        down = projection("ffn_down", DOWN, self.intermediate_size, self.hidden_size)
        return first, replace(down, multiplier=self.output_multiplier)

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        return {self.children()[1].name: SeededSize(blocks**-0.5)}

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        gate_up, down = self.children()
        return down(model, step, gate_up(model, step, x, norm), residual=residual)
