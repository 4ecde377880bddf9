"""tank's names for the weights of a traced model, and where each comes from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...tensor_names import WEIGHT
from ...tracing.graph import Input, Node
from .modeling import decoder_layers
from .stand_ins import Boundary


@dataclass(frozen=True)
class Origin:
    #: The tensor's name in transformers.
    name: str
    #: A matrix is `[outputs, inputs]`, and any other tensor is flattened.
    is_matrix: bool = False
    #: transformers holds this matrix as `[inputs, outputs]`.
    transposed: bool = False


class Names:
    """A weight is named after the block that first uses it, and its path within that layer."""

    def __init__(self, model: Any, stored: Mapping[str, Tensor], nodes: Sequence[Node]) -> None:
        self.stored, self._layers = stored, [f"{path}." for path in decoder_layers(model)]
        self.origins: dict[str, Origin] = {}
        self._blocks: dict[str, int] = {}
        block = -1
        for node in nodes:
            for source in (ref.node.target for ref in node.refs()):
                if isinstance(source, Input):
                    self._blocks.setdefault(source.name, block)
            block += isinstance(node.target, Boundary)
        self._head = block - 1

    def add(self, origin: Origin, name: str | None = None, block: int | None = None) -> str:
        """Returns the tensor's name, which is `name` if that is given."""
        name = name or self._default(origin, self._blocks[origin.name] if block is None else block)
        while self.origins.setdefault(name, origin) != origin:
            module, _, suffix = name.rpartition(".")
            name = f"{module}_again.{suffix}"
        return name

    def module(self, origin: Origin, name: str | None = None) -> str:
        """As `add`, for a layer that is named without the suffix of its weight."""
        whole = name or self._default(origin, self._blocks[origin.name]).removesuffix(WEIGHT)
        return self.add(origin, whole + WEIGHT).removesuffix(WEIGHT)

    def linears(self, head: str) -> dict[str, str]:
        """Returns the module of each matrix. A tied LM head is known by the embedding's name until now."""
        paths = {own: each.name.removesuffix(WEIGHT) for own, each in self.origins.items() if each.is_matrix}
        return paths | {"output" + WEIGHT: head}

    def _default(self, origin: Origin, block: int) -> str:
        if not 0 <= block < self._head:
            return f"{'token_embd' if block < 0 else 'output'}_{origin.name}"
        layer = next((layer for layer in self._layers if origin.name.startswith(layer)), "")
        return f"blk.{block}.{origin.name.removeprefix(layer)}"
