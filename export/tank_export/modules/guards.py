"""Checks, inside the compiled module, the indices and integer divisors that eager torch would refuse.

IREE trusts both, so a bad index would read or write outside its tensor. A guard puts a harmless value in
the place of each bad one and counts them. The module returns the counts, and the runtime raises the error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

aten = torch.ops.aten
#: These take a tensor, an axis and an index. The second set also counts from the end, as `x[-1]` does.
_ALONG_AXIS = {aten.gather, aten.index_select, aten.index_add, aten.index_copy, aten.index_reduce}
_ALONG_AXIS |= {aten.scatter, aten.scatter_add, aten.scatter_reduce}
_WRAPPING = {aten.index_fill, aten.take_along_dim}
_LOSSES = {aten.cross_entropy_loss, aten.nll_loss, aten.nll_loss_nd, aten.nll_loss2d}
_DIVISIONS = {aten.div, aten.divide, aten.floor_divide, aten.remainder, aten.fmod}


class Guard(NamedTuple):
    operand: Node
    #: This takes the values of the op's arguments by name, and the operand. It marks the bad elements.
    is_bad: Callable[[Mapping[str, Any], Tensor], Tensor]
    problem: str = "an index is out of range"
    harmless: int = 0

    def apply(self, node: Node, values: Mapping[Node, Any]) -> tuple[Tensor, Tensor]:
        """Returns the operand without its bad elements, and how many there were."""
        operand = values[self.operand]
        bad = self.is_bad(named_arguments(node, values.__getitem__), operand)
        # For a GPU, IREE cannot compile a sum over several axes that it has fused with a broadcast.
        return torch.where(bad, self.harmless, operand), bad.flatten().sum()


def guards_of(node: Node) -> list[Guard]:
    """Returns a guard for each operand of `node` that is an index or an integer divisor."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    return [guard for guard in _candidates(node) if _holds_integers(guard.operand)]


def _candidates(node: Node) -> Iterator[Guard]:
    op, given = node.target.overloadpacket, named_arguments(node)  # type: ignore[union-attr]
    if op in (aten.embedding, aten.embedding_bag):
        yield _in_range(given["indices"], lambda a: a["weight"].shape[0])
    elif op in _ALONG_AXIS | _WRAPPING:
        index = given.get("index") or given["indices"]
        yield _in_range(index, lambda a: _length(a["self"], a["dim"]), wraps=op in _WRAPPING)
    elif op in (aten.take, aten.put):
        yield _in_range(given["index"], lambda a: a["self"].numel(), wraps=True)
    elif op in (aten.index, aten.index_put):
        yield from _advanced_indices(given["indices"])
    elif op is aten.one_hot:
        yield _in_range(given["self"], lambda a: a["num_classes"])
    elif op in (aten.max_unpool2d, aten.max_unpool3d):
        yield _in_range(given["indices"], lambda a: math.prod(a["output_size"]))
    elif op in _LOSSES:
        classes = _in_range(given["target"], lambda a: a["self"].shape[min(1, a["self"].ndim - 1)])
        yield classes._replace(is_bad=lambda a, x: classes.is_bad(a, x) & (x != a["ignore_index"]))
    elif op in _DIVISIONS and _holds_integers(node):
        yield Guard(given["other"], lambda _, x: x == 0, "an integer is divided by zero", harmless=1)


def _advanced_indices(indices: list[Node | None]) -> Iterator[Guard]:
    axis = 0
    for index in indices:
        if index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8):
            axis += index.meta[
                "val"
            ].ndim  # A mask covers as many axes as it has, and cannot be out of range.
            continue
        yield _in_range(index, lambda a, axis=axis: a["self"].shape[axis], wraps=True)
        axis += 1


def _in_range(index: Any, size: Callable[..., Any], wraps: bool = False) -> Guard:
    def is_bad(arguments: Mapping[str, Any], x: Tensor) -> Tensor:
        return (x < (-size(arguments) if wraps else 0)) | (x >= size(arguments))

    return Guard(index, is_bad)


def _length(x: Tensor, axis: int | None) -> Any:
    return x.numel() if axis is None or not x.ndim else x.shape[axis]


def _holds_integers(operand: Any) -> bool:
    value = operand.meta.get("val") if isinstance(operand, Node) else None
    if not isinstance(value, Tensor) or value.is_floating_point() or value.dtype == torch.bool:
        return False
    return not any(isinstance(size, int) and size == 0 for size in value.shape)


def named_arguments(node: Node, value: Callable[[Node], Any] = lambda operand: operand) -> dict[str, Any]:
    """Returns the arguments of an op's node by their names, defaults included, with `value` of each node."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    args, kwargs = map_arg((node.args, node.kwargs), value)
    defaults = {each.name: each.default_value for each in schema}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs
