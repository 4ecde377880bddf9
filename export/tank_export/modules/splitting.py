"""Turns a linear whose result is only split, as a joined q, k and v is, into one linear for each slice.

Kernels take contiguous operands, so the slices would otherwise be copied out of the whole.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten
_SPLITS = (aten.chunk, aten.split, aten.split_with_sizes)


def linear_operands(node: Node) -> tuple[Any, Any, Any]:
    named = dict(zip(("input", "weight", "bias"), node.args, strict=False)) | dict(node.kwargs)
    return named["input"], named["weight"], named.get("bias")


def split_linear(node: Node, parameters: Collection[Node]) -> None:
    """Leaves the linear `node` without users if it can be split."""
    x, weight, bias = linear_operands(node)
    split = next(iter(node.users))
    if len(node.users) > 1 or getattr(split.target, "overloadpacket", None) not in _SPLITS:
        return
    axis = split.args[2] if len(split.args) > 2 else split.kwargs.get("dim", 0)
    widths = [piece.shape[-1] for piece in split.meta["val"]]
    if axis not in (-1, node.meta["val"].ndim - 1) or weight not in parameters or len(weight.users) > 1:
        return
    if not all(isinstance(width, int) and width for width in widths):
        return
    ends = [0, *itertools.accumulate(widths)]

    def add(target: Any, args: tuple[Any, ...], value: torch.Tensor) -> Node:
        with node.graph.inserting_before(node):
            added = node.graph.call_function(target, args)
        added.meta = node.meta | {"val": value}
        return added

    for piece in [user for user in split.users if user.target is operator.getitem]:
        index: Any = piece.args[1]
        start, end = ends[index], ends[index + 1]
        rows = [
            t and add(aten.slice.Tensor, (t, 0, start, end), t.meta["val"][start:end]) for t in (weight, bias)
        ]
        piece.replace_all_uses_with(add(aten.linear.default, (x, *rows), piece.meta["val"]))
