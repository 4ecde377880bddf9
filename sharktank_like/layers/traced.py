"""The layers of a model that was traced and not written: lists of statements on named tensors.

A parameter file holds them, so it needs neither transformers nor the checkpoint's code again.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import ops
from ..ops.plain_torch import Port
from ..tensors import DTYPE_NAMES, DTYPES, LazyTensor
from .attention import attend, kv_cache
from .base import Layer, MatrixTraits, PagedKv, SeededSize, Step
from .context import ModelContext
from .embedding import Embedding
from .experts import Experts
from .network import Network, Sublayer
from .norms import RmsNorm
from .projection import Projection

#: A statement reads the step's rows under this name.
ROWS = "rows"
#: This table turns no head, for attention whose input has its positions already.
NO_ROTATION = ops.RopeTable((0.0,))
#: A `Compute` gives results of this dtype in the type of the model's activations.
ACTIVATIONS = "activations"


@dataclass(frozen=True)
class Lookup(Layer):
    table: Embedding

    def children(self) -> tuple[Layer, ...]:
        return (self.table,)

    def __call__(self, model: ModelContext, step: Step) -> Tensor:
        return self.table(model, step)


@dataclass(frozen=True)
class Normalize(Layer):
    norm: RmsNorm

    def children(self) -> tuple[Layer, ...]:
        return (self.norm,)

    def __call__(self, model: ModelContext, step: Step, x: Tensor) -> Tensor:
        return self.norm(model, x)


@dataclass(frozen=True)
class Product(Layer):
    projection: Projection
    norm: RmsNorm | None = None
    is_router: bool = False

    def children(self) -> tuple[Layer | None, ...]:
        return self.norm, self.projection

    def matrix_traits(self) -> dict[str, MatrixTraits]:
        return {
            matrix.name: MatrixTraits(is_router=True) for matrix in self.projection.matrices if self.is_router
        }

    def __call__(self, model: ModelContext, step: Step, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.projection(model, step, x, self.norm, residual)


@dataclass(frozen=True)
class Attend(Layer):
    """Paged attention on rows that hold q, k and v."""

    layer: int
    heads: int
    kv_heads: int
    head_dim: int
    softmax: ops.Softmax
    rope: ops.RopeTable = NO_ROTATION
    #: The name of the tensor that has a sink for each head.
    sinks: str | None = None

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {self.sinks: (self.heads,)} if self.sinks else {}

    def state(self) -> tuple[int, PagedKv]:
        return self.layer, PagedKv(self.kv_heads, self.head_dim, self.softmax.window)

    def __call__(self, model: ModelContext, step: Step, qkv: Tensor) -> Tensor:
        softmax = replace(self.softmax, sinks=self.sinks and model.dtype_of(self.sinks))
        sizes, inputs = (self.heads, self.kv_heads, self.head_dim), ops.Qkv(2 * len(self.rope.frequencies))
        op = ops.Attention(*sizes, model.numerics.dtype, inputs, softmax, kv_cache(model, self.layer))
        operands = {"qkv": qkv} | ({"sinks": model.parameter(self.sinks)} if self.sinks else {})
        return attend(model, step, f"blk.{self.layer}.attention", op, self.layer, self.rope, operands)


@dataclass(frozen=True)
class ChosenExperts(Experts):
    """The model's own code chooses. It gives each expert's weight, or minus infinity if it is not chosen."""

    def children(self) -> tuple[Layer, ...]:
        return ()

    def matrix_traits(self) -> dict[str, MatrixTraits]:
        stacked = MatrixTraits(self.routing.experts, self.routing.chosen, adapted_by_op=True)
        return {stack.name: stacked for stack in self.stacks}

    def __call__(  # type: ignore[override]
        self, model: ModelContext, step: Step, x: Tensor, weights: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        return self._routed(model, step, x, None, residual, weights)


@dataclass(frozen=True)
class Compute(Layer):
    """Plain torch. It computes in f32, whatever the types of the weights and the activations are."""

    op: ops.PlainTorch
    #: For each operand, the name of a weight, or "" for the next tensor that the statement reads.
    parameters: tuple[str, ...]

    def weights(self) -> dict[str, tuple[int, ...]]:
        pairs = zip(self.parameters, self.op.inputs().values(), strict=True)
        return {name: kind.shape for name, kind in pairs if name}

    def problems(self, tensors: Mapping[str, LazyTensor]) -> Iterator[str]:
        if len(self.parameters) != len(self.op.takes) or not _runs(self.op):
            yield "the plain torch of a layer is damaged"

    def __call__(self, model: ModelContext, step: Step, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        read = iter(tensors)
        operands = [model.parameter(name) if name else next(read) for name in self.parameters]
        takes = (
            Port(port.shape, DTYPE_NAMES[x.dtype]) for port, x in zip(self.op.takes, operands, strict=True)
        )
        narrow = {ACTIVATIONS: model.numerics.dtype}
        gives = (Port(port.shape, narrow.get(port.dtype, port.dtype)) for port in self.op.gives)
        op = replace(self.op, takes=tuple(takes), gives=tuple(gives))
        return op(**dict(zip(op.inputs(), operands, strict=True)))


@dataclass(frozen=True)
class Statement:
    """It has exactly one of the layers."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    lookup: Lookup | None = None
    normalize: Normalize | None = None
    product: Product | None = None
    attend: Attend | None = None
    experts: ChosenExperts | None = None
    compute: Compute | None = None

    @property
    def layer(self) -> Lookup | Normalize | Product | Attend | ChosenExperts | Compute:
        layer = self.lookup or self.normalize or self.product or self.attend or self.experts or self.compute
        assert layer is not None
        return layer


@dataclass(frozen=True)
class Section(Sublayer):
    """The embedding, a block, or what follows the blocks."""

    #: The module in transformers that it stands for.
    module: str
    statements: tuple[Statement, ...]
    #: The names of the residual stream before it, which the embedding lacks, and of its result.
    takes: str
    gives: str
    #: Later sections read these tensors too.
    keeps: tuple[str, ...] = ()

    def children(self) -> tuple[Layer, ...]:
        return tuple(statement.layer for statement in self.statements)

    def __call__(self, model: ModelContext, step: Step, x: Tensor | None = None) -> Tensor:
        return self.run(model, step, x)[self.gives]

    def run(self, model: ModelContext, step: Step, x: Tensor | None) -> dict[str, Tensor]:
        values = step.extras | {ROWS: step.rows} | ({} if x is None else {self.takes: x})
        for statement in self.statements:
            results = statement.layer(model, step, *(values[name] for name in statement.reads))
            values.update(
                zip(statement.writes, results if isinstance(results, tuple) else [results], strict=True)
            )
        step.extras |= {name: values[name] for name in self.keeps}
        return values


@dataclass(frozen=True)
class TracedNetwork(Network):
    embedding: Section  # type: ignore[assignment]
    #: This gives the hidden states that transformers' base model returns. It is None if they are of
    #: another width than the stream.
    norm: Section | None  # type: ignore[assignment]
    lm_head: Section  # type: ignore[assignment]

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        """As in tank's own layers: larger queries, smaller branches, and a large table unless it is tied."""
        sizes, stored = {}, {matrix.stored for each in self.each(Projection) for matrix in each.matrices}
        for section in self.each(Section):
            attended = {statement.reads[0] for statement in section.statements if statement.attend}
            for statement in section.statements:
                if statement.lookup and (table := statement.lookup.table).name not in stored:
                    sizes[table.name] = SeededSize(table.hidden_size**0.5)
                elif statement.product and statement.writes[0] in attended:
                    sizes[statement.product.projection.matrices[0].name] = SeededSize(2.0)
                elif statement.product and len(statement.reads) > 1:
                    sizes[statement.product.projection.matrices[0].name] = SeededSize(blocks**-0.5)
        return sizes

    def hidden(self, model: ModelContext, x: Tensor) -> Tensor:
        assert self.norm is not None
        return self.norm(model, _no_step(x), x)

    def lm_head_input(self, model: ModelContext, x: Tensor) -> Tensor:
        statements = self.lm_head.statements
        at = next(i for i, s in enumerate(statements) if s.product and s.product.projection.name == "output")
        x = replace(self.lm_head, statements=statements[:at], gives=statements[at].reads[0])(
            model, _no_step(x), x
        )
        norm = (product := statements[at].product) and product.norm
        return norm.setting(model).apply(x, norm.weight(model)) if norm else x.float()

    def logits(self, model: ModelContext, step: Step, x: Tensor) -> Tensor:
        return self.lm_head(model, step, x)


@functools.cache
def _runs(op: ops.PlainTorch) -> bool:
    """Tries code that came from a file on tensors without data."""
    try:
        op = replace(op, gives=tuple(Port(port.shape, "f32") for port in op.gives))
        rows = collections.defaultdict[str, int](lambda: 3)
        op(
            **{
                n: torch.empty(t.sizes(rows), dtype=DTYPES[t.dtype], device="meta")
                for n, t in op.inputs().items()
            }
        )
    except Exception:
        return False
    return True


def _no_step(x: Tensor) -> Step:
    """What follows the blocks reads nothing of a step but its adapters."""
    return Step(x, x, [])
