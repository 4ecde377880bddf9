"""What a trace records: calls in their order, and the values that pass between them."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]


class Result(NamedTuple):
    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class Input:
    """The target of a node that stands for an argument or a parameter."""

    name: str
    is_parameter: bool = False


@dataclass(eq=False)
class Node:
    #: An ATen op, an `Input`, a tensor that is a constant, or whatever else was given to `Tracer.call`.
    target: Any
    args: Sequence[Any]
    results: Sequence[Result]
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: It is kept even if nothing reads its results, and no plain torch moves past it.
    has_effects: bool = False

    @property
    def is_plain(self) -> bool:
        return isinstance(self.target, torch._ops.OpOverload)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.target, torch.Tensor)

    def refs(self) -> list[Ref]:
        found: list[Ref] = []
        map_refs([self.args, self.kwargs], found.append)
        return found

    def result(self, index: int = 0) -> Ref:
        return Ref(self, index, self.results[index].shape)


@dataclass(frozen=True)
class Ref:
    """A node's result, read in row-major order as `shape`. So a reshape is no node, and hides no pattern."""

    node: Node
    position: int
    shape: Shape

    @property
    def value(self) -> tuple[Node, int]:
        return self.node, self.position

    @property
    def dtype(self) -> torch.dtype:
        return self.node.results[self.position].dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def reshaped(self, *shape: int) -> Ref:
        assert math.prod(shape) == self.numel
        return Ref(self.node, self.position, shape)


def map_refs(item: Any, change: Callable[[Ref], Any]) -> Any:
    if isinstance(item, list | tuple):
        return [map_refs(each, change) for each in item]
    if isinstance(item, dict):
        return {key: map_refs(each, change) for key, each in item.items()}
    return change(item) if isinstance(item, Ref) else item


def live(nodes: Sequence[Node], results: Iterable[Ref]) -> list[Node]:
    """Leaves out the nodes that neither have effects nor lead to `results`."""
    needed = {ref.node for ref in results}
    for node in reversed(nodes):
        if node.has_effects or node in needed:
            needed.update([node], (ref.node for ref in node.refs()))
    return [node for node in nodes if node in needed]


def users_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    users = collections.defaultdict(list)
    for node in nodes:
        for source in dict.fromkeys(ref.node for ref in node.refs()):
            users[source].append(node)
    return users


class Sizes:
    """Gives each size that is known only at run time a large prime, so that a product names its factors.

    Tracing on such plain integers is many times quicker than on torch's symbolic ones.
    """

    def __init__(self, least: int = 2**19) -> None:
        self._primes = (n for n in itertools.count(least) if all(n % k for k in range(2, math.isqrt(n) + 1)))
        self._known: dict[str, int] = {}

    def __getitem__(self, name: str) -> int:
        if name not in self._known:
            self._known[name] = next(self._primes)
        return self._known[name]

    def factors(self, size: int) -> tuple[int, list[str]]:
        """Splits a number into a constant and the names of the sizes that it is multiplied by."""
        names = []
        for name, prime in self._known.items():
            while size and size % prime == 0:
                names.append(name)
                size //= prime
        return size, names
