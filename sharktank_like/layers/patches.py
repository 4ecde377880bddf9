"""The layers of a tower that differ from a language model's. Each row is one patch of a picture."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import ops
from ..tensor_names import DOWN, GATE_UP
from .attention import Attention
from .base import Layer, PagedKv, SeededSize, Step
from .context import ModelContext
from .mlp import GatedMlp
from .network import Branch, Sublayer
from .norms import LayerNorm, RmsNorm
from .projection import Projection

BOUNDS = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True)
class ClippedProjection(Projection):
    """Each matrix has learned bounds for its input and for its output."""

    def weights(self) -> dict[str, tuple[int, ...]]:
        return super().weights() | {f"{m.name}.{bound}": (1,) for m in self.matrices for bound in BOUNDS}

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        sizes = {bound: SeededSize(-8.0 if bound.endswith("min") else 8.0) for bound in BOUNDS}
        return {f"{m.name}.{bound}": size for m in self.matrices for bound, size in sizes.items()}

    def __call__(
        self,
        model: ModelContext,
        step: Step,
        x: Tensor,
        norm: RmsNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        def clipped(values: Tensor, name: str) -> Tensor:
            low, high = (model.parameter(f"{name}_{end}").to(values.dtype) for end in ("min", "max"))
            return torch.minimum(torch.maximum(values, low), high)

        assert residual is None
        x = norm(model, x) if norm else x
        # With each kind of call in one place, the plain torch between them makes few ops.
        inputs = [clipped(x, f"{m.name}.input") for m in self.matrices]
        products = [
            Projection(m.name, self.inputs, (m,))(model, step, own)
            for m, own in zip(self.matrices, inputs, strict=True)
        ]
        parts = [clipped(own, f"{m.name}.output") for m, own in zip(self.matrices, products, strict=True)]
        if not self.gate:
            return torch.cat(parts, 1)
        op = ops.Join((parts[0].shape[1], parts[1].shape[1]), model.numerics.dtype, self.gate)
        return model.apply(self.name, op, first=parts[0], second=parts[1])


def _clipped(projection: Projection) -> Projection:
    return ClippedProjection(projection.name, projection.inputs, projection.matrices, projection.gate)


@dataclass(frozen=True)
class PatchAttention(Attention):
    """Every patch sees every other. Nothing is kept, so all blocks use one layer of a cache in turn."""

    source: int | None = 0
    clipped: bool = False

    @property
    def qkv(self) -> Projection:
        return _clipped(super().qkv) if self.clipped else super().qkv

    @property
    def output(self) -> Projection:
        return _clipped(super().output) if self.clipped else super().output

    def state(self) -> tuple[int, PagedKv] | None:
        return super().state() if self.layer == 0 else None

    def borrows_state(self) -> bool:
        return False

    def sees_ahead(self, step: Step) -> bool:
        return True


@dataclass(frozen=True)
class ClippedMlp(GatedMlp):
    def children(self) -> tuple[Projection, Projection]:
        gate_up, down = super().children()
        return _clipped(gate_up), _clipped(down)


@dataclass(frozen=True)
class PlainMlp(GatedMlp):
    """It has an activation in place of a gate."""

    def children(self) -> tuple[Projection, Projection]:
        def linear(name: str, inputs: int, outputs: int) -> Projection:
            return Projection.in_block(self.layer, name, inputs, {name: outputs}, self.biases)

        up = linear(GATE_UP[1], self.hidden_size, self.intermediate_size)
        down = linear(DOWN[0], self.intermediate_size, self.hidden_size)
        return replace(up, activation=self.activation), down


@dataclass(frozen=True)
class LayerNormResidual(Sublayer):
    """Computes `x + branch(before(x))`."""

    before: LayerNorm
    branch: Branch

    def children(self) -> tuple[Layer, ...]:
        return self.before, self.branch

    def __call__(self, model: ModelContext, step: Step, x: Tensor) -> Tensor:
        return self.branch(model, step, self.before(model, x), None, x)
