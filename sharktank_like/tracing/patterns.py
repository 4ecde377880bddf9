"""Small questions about a graph, from which patterns are made. Each takes anything, and may answer None."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .graph import Input, Node, Ref

#: This unpacks in place of the two operands of a node that did not match.
NO_PAIR: Any = (None, None)


class Slice(NamedTuple):
    """A range of the last axis."""

    whole: Ref
    start: int
    end: int


def operands(item: Any, packet: Any) -> Any:
    """Returns the arguments of a node, or of the node of a ref, if it calls that ATen op with no keywords."""
    node = item.node if isinstance(item, Ref) else item
    matches = isinstance(node, Node) and node.is_plain and node.target.overloadpacket is packet
    return list(node.args) if matches and not node.kwargs else None


def both_orders(pair: Sequence[Any] | None) -> list[tuple[Any, Any]]:
    return [(pair[0], pair[1]), (pair[1], pair[0])] if pair and len(pair) == 2 else []


def parameter_of(item: Any) -> str | None:
    source = item.node.target if isinstance(item, Ref) else None
    return source.name if isinstance(source, Input) and source.is_parameter else None


def slice_of(item: Any) -> Any:
    if not (given := operands(item, torch.ops.aten.slice)):
        return None
    whole, axis, start, end, step = given + [0, None, None, 1][len(given) - 1 :]
    if axis not in (-1, len(whole.shape) - 1) or step != 1:
        return None
    return Slice(whole, *slice(start, end).indices(whole.shape[-1])[:2])
