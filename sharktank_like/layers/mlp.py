"""The gated feed-forward layer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor

from .base import Step
from .network import Branch
from .norms import RmsNorm
from .projection import Projection

if TYPE_CHECKING:
    from ..model.transformer import Transformer

GATE_UP, DOWN = ("ffn_gate", "ffn_up"), ("ffn_down",)


@dataclass(frozen=True)
class GatedMlp(Branch):
    layer: int
    width: int
    inner: int
    #: "silu" or "gelu_tanh".
    activation: str
    #: The linears that have a bias, such as "ffn_up".
    biases: tuple[str, ...] = ()
    #: Ends the names of its matrices.
    suffix: str = ""
    #: Of its output.
    multiplier: float = 1.0

    def parts(self) -> tuple[Projection, Projection]:
        def projection(name: str, inputs: int, linears: tuple[str, ...], outputs: int) -> Projection:
            sizes = {linear + self.suffix: outputs for linear in linears}
            return Projection.in_block(self.layer, name + self.suffix, inputs, sizes, self.biases)

        return (
            replace(projection("ffn_gate_up", self.width, GATE_UP, self.inner), gate=self.activation),
            replace(projection("ffn_down", self.inner, DOWN, self.width), multiplier=self.multiplier),
        )

    def __call__(
        self, model: Transformer, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        gate_up, down = self.parts()
        return down(model, step, gate_up(model, step, x, norm), residual=residual)
