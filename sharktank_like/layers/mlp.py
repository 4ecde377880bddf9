"""The gated feed-forward layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .base import Step
from .network import Branch
from .norms import RmsNorm
from .projection import Projection

if TYPE_CHECKING:
    from ..model import Transformer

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

    def parts(self) -> tuple[Projection, Projection]:
        gate_up = dict.fromkeys(GATE_UP, self.inner)
        return (
            Projection.in_block(self.layer, "ffn_gate_up", self.width, gate_up, self.biases, self.activation),
            Projection.in_block(self.layer, "ffn_down", self.inner, {"ffn_down": self.width}, self.biases),
        )

    def __call__(
        self, model: Transformer, step: Step, x: Tensor, norm: RmsNorm, residual: Tensor | None
    ) -> Tensor:
        gate_up, down = self.parts()
        return down(model, step, gate_up(model, step, x, norm), residual=residual)
