"""How layers join: a branch on the residual stream, a block of those, and a whole model."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .. import ops
from .base import Layer, Step
from .embedding import Embedding
from .layout import Layout
from .norms import RmsNorm
from .projection import Projection

if TYPE_CHECKING:
    from ..model.transformer import Transformer


class Branch(Layer):
    def __call__(
        self, model: Transformer, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        """`residual + f(norm(x))`. It is given the norm and the sum so that its ops can fuse them."""
        raise NotImplementedError


class Stage(Layer):
    def __call__(self, model: Transformer, step: Step, x: Tensor) -> Tensor:
        """The residual stream after it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Residual(Stage):
    """`(x + after(branch(before(x)))) * scale`."""

    before: RmsNorm | None
    branch: Branch
    after: RmsNorm | None = None
    #: The name of one number. It needs `after`.
    scale: str | None = None

    def parts(self) -> tuple[Layer | None, ...]:
        return self.before, self.branch, self.after

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {self.scale: (1,)} if self.scale else {}

    def __call__(self, model: Transformer, step: Step, x: Tensor) -> Tensor:
        return self.added(model, step, x, x)

    def added(self, model: Transformer, step: Step, x: Tensor, residual: Tensor | None) -> Tensor:
        """The same, with another first term or none."""
        if self.after is None:
            return self.branch(model, step, x, self.before, residual)
        operands = {"x": self.branch(model, step, x, self.before, None), "norm": self.after.weight(model)}
        operands |= {} if residual is None else {"residual": residual}
        operands |= {"scale": model.parameter(self.scale)} if self.scale else {}
        scale = model.checkpoint.tensors[self.scale].type.dtype if self.scale else None
        norm = self.after.setting(model)
        op = ops.AddNorm(self.after.size, model.numerics.dtype, norm, residual is not None, scale)
        return model.apply(self.after.name, op, **operands)


@dataclass(frozen=True)
class Beside(Branch):
    """The sum of branches that read the same input, each between its own norms."""

    terms: tuple[Residual, ...]

    def parts(self) -> tuple[Layer, ...]:
        return self.terms

    def __call__(
        self, model: Transformer, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        for term in self.terms:
            residual = term.added(model, step, x, residual)
        assert norm is None and residual is not None
        return residual


Block = tuple[Stage, ...]


@dataclass(frozen=True)
class Network(Layer):
    embedding: Embedding
    blocks: tuple[Block, ...]
    norm: RmsNorm
    head: Projection
    #: See `ops.SoftCap`. 0 is none.
    logit_cap: float = 0.0
    #: In a head that drafts, what makes its first features. None takes what the target's own head reads.
    merge: Any = None

    def parts(self) -> tuple[Layer, ...]:
        stages = (stage for block in self.blocks for stage in block)
        return self.embedding, self.merge, *stages, self.norm, self.head

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor of an unquantized checkpoint, in the order of use."""
        return {name: shape for layer in self.each(Layer) for name, shape in layer.weights().items()}

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(filter(None, (layer.state() for layer in self.each(Layer))))

    @functools.cached_property
    def cached_layers(self) -> list[int]:
        """The blocks that keep keys and values."""
        return sorted(block for blocks in self.layout.paged.values() for block in blocks)
