"""How layers join: a branch on the residual stream, a block of those, and a whole model."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import ops
from ..tensor_names import WEIGHT
from .base import Layer, MatrixTraits, SeededSize, Step
from .context import ModelContext
from .embedding import Embedding
from .layout import Layout
from .norms import RmsNorm
from .projection import Projection


class Branch(Layer):
    """A function such as attention or an MLP, whose result is added to the residual stream."""

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        """Returns `residual + f(norm(x))`. It gets the norm and the residual so its ops can fuse them."""
        raise NotImplementedError


class Sublayer(Layer):
    """One step of a block, from the residual stream to the residual stream."""

    def __call__(self, model: ModelContext, step: Step, x: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Residual(Sublayer):
    """Computes `(x + after(branch(before(x)))) * scale`."""

    before: RmsNorm | None
    branch: Branch
    after: RmsNorm | None = None
    #: This names a tensor of one number. Only a sublayer with an `after` norm can have it.
    scale: str | None = None

    def children(self) -> tuple[Layer | None, ...]:
        return self.before, self.branch, self.after

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {self.scale: (1,)} if self.scale else {}

    def __call__(self, model: ModelContext, step: Step, x: Tensor) -> Tensor:
        return self.added(model, step, x, x)

    def added(self, model: ModelContext, step: Step, x: Tensor, residual: Tensor | None) -> Tensor:
        """Adds the branch's result to `residual`, which need not be its input `x`, and may be None."""
        if self.after is None:
            return self.branch(model, step, x, self.before, residual)
        operands = {"x": self.branch(model, step, x, self.before, None), "norm": self.after.weight(model)}
        operands |= {} if residual is None else {"residual": residual}
        operands |= {"scale": model.parameter(self.scale)} if self.scale else {}
        scale = model.dtype_of(self.scale) if self.scale else None
        norm = self.after.setting(model)
        op = ops.AddNorm(self.after.size, model.numerics.dtype, norm, residual is not None, scale)
        return model.apply(self.after.name, op, **operands)


@dataclass(frozen=True)
class Parallel(Branch):
    """The sum of branches that read the same input, each between its own norms."""

    terms: tuple[Residual, ...]

    def children(self) -> tuple[Layer, ...]:
        return self.terms

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        for term in self.terms:
            residual = term.added(model, step, x, residual)
        assert norm is None and residual is not None
        return residual


Block = tuple[Sublayer, ...]


@dataclass(frozen=True)
class Network(Layer):
    embedding: Embedding
    blocks: tuple[Block, ...]
    norm: RmsNorm
    lm_head: Projection
    #: `ops.SoftCap` limits the logits to this, unless it is 0.
    logit_cap: float = 0.0
    #: A drafter may have a layer that makes its first features from several of the target's streams.
    merge: Any = None

    def children(self) -> tuple[Layer, ...]:
        sublayers = (sublayer for block in self.blocks for sublayer in block)
        return self.embedding, self.merge, *sublayers, self.norm, self.lm_head

    def hidden(self, model: ModelContext, x: Tensor) -> Tensor:
        """Turns the last residual stream into the model's hidden states."""
        return self.norm(model, x)

    def lm_head_input(self, model: ModelContext, x: Tensor) -> Tensor:
        """Returns what the LM head's matrix is multiplied with, in f32."""
        return self.norm.setting(model).apply(x, self.norm.weight(model))

    def logits(self, model: ModelContext, step: Step, x: Tensor) -> Tensor:
        logits = self.lm_head(model, step, x, self.norm)
        if not self.logit_cap:
            return logits
        return model.apply("output_cap", ops.SoftCap(logits.shape[1], self.logit_cap), x=logits)

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        # A tied table is as small as an output matrix, but a recurrent layer would magnify its rounding.
        if self.lm_head.matrices[0].stored == self.embedding.name and not self.layout.recurrent:
            return {}
        return {self.embedding.name: SeededSize(self.embedding.hidden_size**0.5)}

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor of an unquantized checkpoint, in the order of use."""
        return {name: shape for layer in self.each(Layer) for name, shape in layer.weights().items()}

    @functools.cached_property
    def traits(self) -> dict[str, MatrixTraits]:
        """What the layers declare about their matrices. A plain linear's matrix need not be listed."""
        return {name: each for layer in self.each(Layer) for name, each in layer.matrix_traits().items()}

    @functools.cached_property
    def lora_sites(self) -> dict[str, tuple[int, int, int, int]]:
        """Gives each linear its first column in the adapters tensor, its inputs, outputs and experts.

        Experts come last, so that the tensor can end before them if no adapter changes one.
        """
        shapes = {
            m.name: (each.inputs, m.outputs, 0) for each in self.each(Projection) for m in each.matrices
        }
        for name, traits in sorted(self.traits.items(), key=lambda item: item[1].experts):
            if traits.adapted_by_op:
                outputs, inputs = self.shapes[name + WEIGHT]
                shapes[name] = (inputs, outputs // max(traits.experts, 1), traits.experts)
        sites, column = {}, 0
        for name, (inputs, outputs, experts) in shapes.items():
            sites[name] = (column, inputs, outputs, experts)
            column += (inputs + outputs) * max(experts, 1)
        return sites

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(filter(None, (layer.state() for layer in self.each(Layer))))

    @functools.cached_property
    def cached_layers(self) -> list[int]:
        """The blocks that keep keys and values."""
        return sorted(block for blocks in self.layout.paged.values() for block in blocks)
