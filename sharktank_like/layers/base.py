"""What a layer declares: its parts, its weights and its state."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor

from .. import ops

#: What follows a linear's name in the names of its tensors.
WEIGHT, CODES, SCALE, INPUT_SCALE, BIAS = ".weight", ".weight:qs", ".weight:d", ".q_input:rscale", ".bias"
#: Of a `reordered` matrix: the input that each of its columns multiplies.
ORDER = ".weight:order"
#: What follows `blk.N` in the name of the KV scale: one value, or one for keys and one for values.
KV_SCALE = ".kv_cache.quantizer:rscale"

L = TypeVar("L", bound="Layer")


@dataclass(frozen=True)
class PagedKv:
    """Keys and values for every token. Layers whose needs are equal share a pool."""

    kv_heads: int
    head_dim: int
    #: How many positions it reads, the newest included. 0 is all.
    window: int = 0
    #: Whether one vector stands for both the key and the value.
    latent: bool = False

    @property
    def elements(self) -> int:
        """For one token."""
        return (2 - self.latent) * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Recurrent:
    """A state of this many f32 `elements`, however long the sequence. Each page has room for one."""

    heads: int
    head_dim: int
    elements: int


State = PagedKv | Recurrent


@dataclass
class Step:
    """What the layers of one forward pass share. `ops.batching` describes rows and pages."""

    rows: Tensor
    pages: Tensor
    #: The tensors of `Layout`. A layer replaces the one that it updates.
    pools: list[Tensor]
    decode_rows: int = 0
    adapters: Tensor | None = None
    #: For a head that drafts: what it knows of each row beside its token.
    features: Tensor | None = None
    rope_tables: dict[ops.RopeTable, Tensor] = field(default_factory=dict)
    layer_inputs: dict[str, Tensor] = field(default_factory=dict)


class Layer:
    """A frozen dataclass that names its weights and holds none. It is called with the model and the step."""

    def parts(self) -> tuple[Layer | None, ...]:
        """The layers within it, in their order of use."""
        return ()

    def weights(self) -> dict[str, tuple[int, ...]]:
        """The shapes of its own unquantized tensors, without those of its parts."""
        return {}

    def state(self) -> tuple[int, State] | None:
        """If it keeps something between steps: the number of its block, and what it needs."""
        return None

    def each(self, kind: type[L]) -> Iterator[L]:
        """It and all that is within it, as far as they are of that kind."""
        if isinstance(self, kind):
            yield self
        for part in filter(None, self.parts()):
            yield from part.each(kind)
