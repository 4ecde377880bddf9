"""Recognizes transformers' usual RoPE, which tank's attention applies without a pass of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...layers.traced import ROWS
from ...ops.batching import POSITION, ROW_FIELDS, TOKEN
from ...tracing.folding import fold_plain
from ...tracing.graph import Input, Node, Ref, Sizes
from ...tracing.patterns import NO_PAIR, both_orders, operands, slice_of

aten = torch.ops.aten


def at_positions(nodes: Sequence[Node], sizes: Sizes, ref: Ref, positions: Sequence[int]) -> Tensor | None:
    """Computes a value for rows at these positions, unless it needs more than the rows."""
    needed = [ref.node]
    for node in needed:
        if not (node.is_plain or node.is_constant or node.target == Input(ROWS)):
            return None
        needed += {each.node: None for each in node.refs() if each.node not in needed}
    if ref.numel % sizes[ROWS]:
        return None
    wanted = ref.reshaped(sizes[ROWS], ref.numel // sizes[ROWS])
    (*_, folded), _ = fold_plain([node for node in nodes if node in needed], [wanted], sizes)
    rows = torch.zeros(len(positions), ROW_FIELDS, dtype=torch.int32)
    rows[:, POSITION], rows[:, TOKEN] = torch.tensor(positions), torch.arange(len(positions)) + 7
    return folded.target.reference(x0=rows)


class Rotations:
    def __init__(self, nodes: Sequence[Node], sizes: Sizes, max_seq_len: int) -> None:
        self._nodes, self._sizes, self._positions = nodes, sizes, (1, 0, 2, max_seq_len // 3, max_seq_len - 1)
        self._table = functools.cache(self._read_table)

    def undo(self, heads: Ref, head_dim: int) -> tuple[Ref, ops.RopeTable] | None:
        """Returns the heads before their rotation, and its table, if that is how they were made."""
        parts, axis = operands(heads, aten.cat) or ([], None)
        if len(parts) == 2 and axis in (-1, len(parts[0].shape) - 1):
            # Only the first elements of each head turn.
            found, rest = self._turned(parts[0]), slice_of(parts[1])
            first = found and slice_of(found[0])
            if found and first and rest and first.whole == rest.whole and rest.whole.shape[-1] == head_dim:
                turned = 2 * len(found[1].frequencies)
                if (first.start, first.end, rest.start, rest.end) == (0, turned, turned, head_dim):
                    return rest.whole, found[1]
            return None
        found = self._turned(heads)
        return found if found and found[0].shape[-1] == head_dim else None

    def _turned(self, ref: Ref) -> tuple[Ref, ops.RopeTable] | None:
        """Matches `x * cos + cat(-x[half:], x[:half]) * sin`."""
        for along, across in both_orders(operands(ref, aten.add)):
            x, cos = operands(along, aten.mul) or NO_PAIR
            swapped, sin = operands(across, aten.mul) or NO_PAIR
            halves, axis = operands(swapped, aten.cat) or ([], None)
            if not isinstance(x, Ref) or len(halves) != 2 or axis not in (-1, len(halves[0].shape) - 1):
                continue
            high, low, dim = (
                slice_of((operands(halves[0], aten.neg) or [None])[0]),
                slice_of(halves[1]),
                x.shape[-1],
            )
            if (high, low) == ((x, dim // 2, dim), (x, 0, dim // 2)) and x.numel == ref.numel:
                table = self._table(cos, sin) if isinstance(cos, Ref) and isinstance(sin, Ref) else None
                return (x, table) if table and 2 * len(table.frequencies) == dim == cos.shape[-1] else None
        return None

    def _read_table(self, cos: Ref, sin: Ref) -> ops.RopeTable | None:
        (angles, magnitude), (same_angles, same_magnitude) = _wave(cos, aten.cos), _wave(sin, aten.sin)
        if not angles or angles != same_angles or magnitude != same_magnitude:
            return None
        if (found := at_positions(self._nodes, self._sizes, angles, self._positions)) is None:
            return None
        frequencies = found[0, : found.shape[1] // 2]
        if not torch.equal(found, torch.tensor(self._positions)[:, None] * frequencies.repeat(2)):
            return None
        return ops.RopeTable(tuple(frequencies.tolist()), magnitude)


def _wave(ref: Ref, function: Any) -> tuple[Ref | None, float]:
    """Matches `function(angles) * magnitude`."""
    wave, magnitude = operands(ref, aten.mul) or (ref, 1.0)
    if not isinstance(magnitude, float):
        return None, 1.0
    return (operands(wave, function) or [None])[0], magnitude
