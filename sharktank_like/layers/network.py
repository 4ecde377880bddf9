"""How layers join: a branch on the residual stream, a block of those, and a whole model."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .. import ops
from .base import Layer, PagedKv, State, Step
from .embedding import Embedding
from .norms import RmsNorm
from .projection import Projection

if TYPE_CHECKING:
    from ..model import Transformer


class Branch(Layer):
    def __call__(
        self, model: Transformer, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        """`residual + f(norm(x))`. It is given the norm and the sum so that its ops can fuse them."""
        raise NotImplementedError


@dataclass(frozen=True)
class Residual(Layer):
    """`x + after(branch(before(x)))`."""

    before: RmsNorm | None
    branch: Branch
    after: RmsNorm | None = None

    def parts(self) -> tuple[Layer | None, ...]:
        return self.before, self.branch, self.after

    def __call__(self, model: Transformer, step: Step, x: Tensor) -> Tensor:
        if self.after is None:
            return self.branch(model, step, x, self.before, residual=x)
        y = self.branch(model, step, x, self.before, residual=None)
        op = ops.AddNorm(self.after.size, model.numerics.dtype, self.after.setting(model))
        return model.apply(self.after.name, op, x=y, norm=self.after.weight(model), residual=x)


Block = tuple[Residual, ...]


@dataclass(frozen=True)
class Network(Layer):
    embedding: Embedding
    blocks: tuple[Block, ...]
    norm: RmsNorm
    head: Projection

    def parts(self) -> tuple[Layer, ...]:
        return self.embedding, *(part for block in self.blocks for part in block), self.norm, self.head

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor of an unquantized checkpoint, in the order of use."""
        return {name: shape for layer in self.each(Layer) for name, shape in layer.weights().items()}

    @functools.cached_property
    def pools(self) -> dict[State, list[int]]:
        """Each kind of state, and the blocks that keep it. Keys and values come first."""
        pools: dict[State, list[int]] = {}
        for block, need in filter(None, (layer.state() for layer in self.each(Layer))):
            pools.setdefault(need, []).append(block)
        return dict(sorted(pools.items(), key=lambda pool: not isinstance(pool[0], PagedKv)))

    @functools.cached_property
    def cached_layers(self) -> list[int]:
        """The blocks that keep keys and values."""
        return sorted(
            block for need, blocks in self.pools.items() if isinstance(need, PagedKv) for block in blocks
        )
