"""What the references of all recurrent ops share: a causal convolution, and a matrix for each head.

A page holds, for each layer, what the last token computed in it left: the matrices, then the latest inputs
as `[taps, channels]`, each at its position modulo `taps`. So a full page is a snapshot, and no position can
be computed twice. Proposals leave nothing there, so a step has all of a sequence's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import Dim, TensorType
from .base import Loop
from .batching import EXTENT, FIRST_PAGE, POSITION, ROWS
from .paging import indices, put_vectors


@dataclass(frozen=True)
class Recur(Loop, name="recur"):
    """For each row and head: `S *= fade;  S += outer(k, strength * (v - k S));  out = q S`.

    Only an op that `erases` subtracts `k S`. A row takes `S` from the first of its two `slots` in `held`, or
    starts from zeros if that is -1, and leaves it in the second.
    """

    heads: int
    key_dim: int
    value_dim: int
    erases: bool
    scalars: ClassVar[tuple[str, ...]] = ("index",)

    def inputs(self) -> dict[str, TensorType]:
        widths = {"q": self.key_dim, "k": self.key_dim, "v": self.value_dim, "fade": 1, "strength": 1}
        types = {name: TensorType((ROWS, self.heads * width), "f32") for name, width in widths.items()}
        return types | {"slots": TensorType((ROWS, 2), "i32")} | self.outputs()

    def outputs(self) -> dict[str, TensorType]:
        width = self.heads * self.value_dim
        held = TensorType((Dim("held"), width * self.key_dim), "f32")
        return {"out": TensorType((ROWS, width), "f32"), "held": held}

    def reference(
        self, index: int, slots: Tensor, out: Tensor, held: Tensor, **rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        row = slots.new_zeros(1) + index
        own = {name: F.embedding(row, tensor).view(self.heads, -1) for name, tensor in rows.items()}
        q, k, v = own["q"][:, :, None], own["k"][:, :, None], own["v"]
        source, target = (F.embedding(row, slots)[:, column] for column in range(2))
        state = torch.where(source[:, None] < 0, 0.0, F.embedding(source.clamp(min=0), held))
        state = state.view(self.heads, self.key_dim, -1) * own["fade"][:, :, None]
        change = own["strength"] * (v - (k * state).sum(1) if self.erases else v)
        state = state + k * change[:, None]
        out = out.index_put_((row,), (q * state).sum(1).view(1, -1))
        return out, held.index_put_((target,), state.view(1, -1))


class RecurrentState:
    """One layer's state in one step. Call `convolve`, then `recur` if it has matrices, and then `store`."""

    def __init__(
        self, operands: dict[str, Tensor], layer: int, layers: int, page_size: int, taps: int, channels: int
    ) -> None:
        self.rows, self.pages, self.cache = operands["rows"], operands["pages"], operands["cache"]
        self.page_size, self.taps, self.layers = page_size, taps, layers
        self.layer = self.pages.new_zeros(1) + layer
        # The pool is read and written as one list of vectors. Slicing the layer out would copy all of it.
        matrices = self.cache.shape[1] // layers - taps * channels
        self.width = math.gcd(matrices, channels)
        self.matrix_vectors, self.input_vectors = matrices // self.width, channels // self.width
        self.vectors = self.cache.view(-1, self.width)
        self.position, self.row = self.rows[:, POSITION], indices(self.rows.shape[0], self.rows)
        self.stored = (self.position >= 0) & (self.position < self.rows[:, EXTENT])
        # A scatter cannot skip an index, so what must not be written repeats the write of this row.
        self.last_stored = torch.where(self.stored, self.row, 0).amax(0, keepdim=True)
        self.writes: list[tuple[Tensor, Tensor]] = []

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Convolves the rows `x` with `weight`, which is `[channels, taps]` with the oldest tap first."""
        offsets = indices(self.taps, x) - (self.taps - 1)
        positions, near = self.position[:, None] + offsets, self._row_at(offsets)
        earlier = F.embedding(self._input_ids(positions.clamp(min=0)), self.vectors).flatten(2)
        seen = torch.where(near[..., None] >= 0, F.embedding(near.clamp(min=0), x), earlier)
        seen = torch.where(positions[..., None] >= 0, seen, 0.0)

        later = self.position + self.taps
        is_replaced = (self._row_at(offsets[:1] * 0 + self.taps)[:, 0] >= 0) & (later < self.rows[:, EXTENT])
        is_replaced = is_replaced & (later // self.page_size == self.position // self.page_size)
        source = torch.where(self.stored & ~is_replaced, self.row, self.last_stored)
        ids = self._input_ids(self.position.clamp(min=0)[:, None], self.stored[:, None])
        self.writes.append((F.embedding(source, ids.flatten(1)), F.embedding(source, x)))
        total = (seen * weight.float().view(-1, self.taps).T).sum(1)
        return total if bias is None else total + bias.float()

    def recur(self, q: Tensor, k: Tensor, v: Tensor, fade: Tensor, strength: Tensor, erases: bool) -> Tensor:
        """Runs `Recur` on `[rows, heads, size]` and `[rows, heads]`. Gives zeros for padding rows."""
        # Each entry of the page list gets a slot. One more, which is never stored, is for proposals.
        pages = torch.cat([self.pages, self.pages.new_zeros(1)])
        slots = indices(pages.shape[0], pages)
        spare, first = slots[-1:], self.rows[:, FIRST_PAGE]
        before = first + (self.position - 1).clamp(min=0) // self.page_size
        source = torch.where(self.position > self.rows[:, EXTENT], spare, before)
        source = torch.where(self.position > 0, source, -1)
        target = torch.where(self.stored, first + self.position.clamp(min=0) // self.page_size, spare)

        ids = self._first_ids(pages)[:, None] + indices(self.matrix_vectors, pages)
        given = {"q": q, "k": k, "v": v, "fade": fade, "strength": strength}
        out, held = Recur(q.shape[1], q.shape[2], v.shape[2], erases).repeat(
            q.shape[0],
            slots=torch.stack([source, target], 1),
            out=torch.zeros_like(v).flatten(1),
            held=F.embedding(ids, self.vectors).flatten(1),
            **{name: tensor.flatten(1) for name, tensor in given.items()},
        )
        is_written = ((slots[:, None] == target) & self.stored).int().amax(1) > 0
        written = torch.where(is_written, slots, target.index_select(0, self.last_stored))
        self.writes.append((F.embedding(written, ids), F.embedding(written, held)))
        return torch.where(self.position[:, None] >= 0, out, 0.0).unflatten(1, (q.shape[1], -1))

    def store(self) -> Tensor:
        """Writes the state, after all that reads it, and returns the cache."""
        ids = torch.cat([ids.flatten() for ids, _ in self.writes])
        values = torch.cat([values.reshape(-1, self.width) for _, values in self.writes])
        return put_vectors(self.vectors, ids, values, self.pages).view(self.cache.shape)

    def _row_at(self, offsets: Tensor) -> Tensor:
        """For each row and offset, the row of the same sequence that is so far away, or else -1."""
        other = self.row[:, None] + offsets
        other = torch.where((other >= 0) & (other < self.rows.shape[0]), other, self.row[:, None])
        fields = F.embedding(other, self.rows)
        is_same = fields[..., FIRST_PAGE] == self.rows[:, FIRST_PAGE, None]
        return torch.where(is_same & (fields[..., POSITION] == self.position[:, None] + offsets), other, -1)

    def _first_ids(self, pages: Tensor) -> Tensor:
        return (pages * self.layers + self.layer) * (self.matrix_vectors + self.taps * self.input_vectors)

    def _input_ids(self, positions: Tensor, wanted: Tensor | None = None) -> Tensor:
        """Where each row's sequence keeps its inputs at `positions`, or page 0 for those not `wanted`."""
        entries = self.rows[:, FIRST_PAGE, None] + positions // self.page_size
        pages = F.embedding(entries, self.pages[:, None])[..., 0]
        first = self._first_ids(pages if wanted is None else torch.where(wanted, pages, 0))
        first = first + self.matrix_vectors + positions % self.taps * self.input_vectors
        return first[..., None] + indices(self.input_vectors, pages)
