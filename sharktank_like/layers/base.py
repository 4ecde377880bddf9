"""What a layer declares: its children, its weights and the state that it keeps between steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from torch import Tensor

from .. import ops
from ..tensors import DTYPE_NAMES, LazyTensor

L = TypeVar("L", bound="Layer")


@dataclass(frozen=True)
class PagedKv:
    """Keys and values for every token. Layers that ask for equal states share a pool."""

    kv_heads: int
    head_dim: int
    #: The layer reads this many positions, the newest included, or all of them if it is 0.
    window: int = 0
    #: A latent cache keeps one vector that stands for both the key and the value.
    latent: bool = False

    @property
    def elements(self) -> int:
        """The number of elements that one token takes."""
        return (1 if self.latent else 2) * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Recurrent:
    """A state of this many f32 `elements`, however long the sequence. Each page has room for one."""

    heads: int
    head_dim: int
    elements: int


State = PagedKv | Recurrent


@dataclass(frozen=True)
class MatrixTraits:
    """How a matrix differs from a plain linear's, so that other code need not know the layer that has it."""

    #: The matrix stacks this many experts, one below the other, and a token uses `active_experts` of them.
    experts: int = 0
    active_experts: int = 0
    is_embedding: bool = False
    #: It is a small matrix that weighs experts or an indexer's heads, and `--quant` leaves it wide.
    is_router: bool = False
    #: Its kernels cannot read it in any quantized format.
    unquantized: bool = False
    #: It is not in a `Projection`, but its own op applies LoRA adapters to it.
    adapted_by_op: bool = False
    #: It reads the same input as the projection of this name, so calibration data for that one fit it too.
    same_input_as: str | None = None


@dataclass(frozen=True)
class PictureUse:
    """What a language model does with the rows of a picture."""

    #: A row has this many vectors. The first is its embedding, and the others are added after a block each.
    levels: int = 1
    #: If positions have three axes, RoPE's pairs go to them in turn until height and width have this many.
    sections: tuple[int, ...] = ()
    #: In these layers, a picture's rows all see each other.
    two_way: Literal["all", "windowed"] | None = None

    def rope(self, table: ops.RopeTable) -> ops.RopeTable:
        axes = (i % 3 if i < 3 * self.sections[i % 3] else 0 for i in range(len(table.frequencies)))
        return replace(table, axes=tuple(axes)) if self.sections else table


@dataclass(frozen=True)
class Pictures:
    """The inputs of a step that come from pictures. `ops.pictures` describes the two tensors."""

    use: PictureUse
    features: Tensor
    places: Tensor

    def put(self, x: Tensor, level: int) -> Tensor:
        if level >= self.use.levels:
            return x
        op = ops.PutFeatures(x.shape[1], self.use.levels, DTYPE_NAMES[x.dtype])
        return op(x=x, features=self.features, places=self.places, level=level)


@dataclass
class Step:
    """What the layers of one forward pass share. `ops.batching` describes rows and pages."""

    rows: Tensor
    pages: Tensor
    #: These are the tensors that `Layout` describes. A layer replaces the one that it updates.
    pools: list[Tensor]
    decode_rows: int = 0
    adapters: Tensor | None = None
    #: The caller or an early layer leaves tensors here for later layers, by names that they agree on.
    extras: dict[str, Tensor] = field(default_factory=dict)
    rope_tables: dict[ops.RopeTable, Tensor] = field(default_factory=dict)
    pictures: Pictures | None = None


@dataclass(frozen=True)
class SeededSize:
    """The size of a seeded tensor, chosen so that the model behaves like a trained one, numerically."""

    #: A matrix makes its output this many times as large as its input, and a vector's values are near it.
    gain: float = 1.0
    #: A vector's values are spread around zero instead.
    centered: bool = False


class Layer:
    """A frozen dataclass that names its weights and holds none. It is called with the model and the step.

    It may call ops, which kernels replace, and plain torch, which IREE compiles.
    """

    def children(self) -> tuple[Layer | None, ...]:
        """Returns the layers within this one, in their order of use. A None is passed over."""
        return ()

    def weights(self) -> dict[str, tuple[int, ...]]:
        """Returns the unquantized shapes of this layer's own tensors, without those of its children."""
        return {}

    def axes(self) -> dict[str, tuple[int, ...]]:
        """Gives the axes that other programs see in tensors which are vectors to tank."""
        return {}

    def matrix_traits(self) -> dict[str, MatrixTraits]:
        """Describes each of its matrices that is not a plain linear's, by its name without a suffix."""
        return {}

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        """Gives each size that is not the default, by name without a suffix, in a model of `blocks`."""
        return {}

    def state(self) -> tuple[int, State] | None:
        """If the layer keeps something between steps, returns the number of its block and what it keeps."""
        return None

    def borrows_state(self) -> bool:
        """Returns whether the layer reads the state that an earlier block keeps."""
        return False

    def problems(self, tensors: Mapping[str, LazyTensor]) -> Iterator[str]:
        """Yields what its ops cannot accept in a checkpoint's tensors, beyond wrong names and shapes."""
        return iter(())

    def each(self, kind: type[L]) -> Iterator[L]:
        """Yields every layer of that kind, from this one down through its children."""
        if isinstance(self, kind):
            yield self
        for child in filter(None, self.children()):
            yield from child.each(kind)
