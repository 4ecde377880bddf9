"""Ops that apply adapters themselves, because their matrices are not plain linears.

They read the same `adapters[slot, rank, width]` as `LoraDelta`. Each row of a batch names its slot.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..tensors import TensorType
from .batching import ADAPTER, ROW_TABLE
from .experts import Experts, Stack
from .latent_attention import LatentAttention
from .linear import ADAPTERS


class LowRank(NamedTuple):
    """A low-rank product with factors of its own for each group. A group is an expert or a head.

    For each rank, an input is multiplied by a vector that shrinks it to one number, and that number by a
    vector that expands it. Group `g` has them at `column + shrink_at + g * shrink_step`, and likewise.
    """

    inputs: int
    outputs: int
    shrink_at: int
    shrink_step: int
    expand_at: int
    expand_step: int

    def reference(self, x: Tensor, groups: Tensor, rows: Tensor, adapters: Tensor, column: int) -> Tensor:
        """Maps `[groups, rows, inputs]` to `[groups, rows, outputs]`. Columns past the end count as zeros."""
        slots, rank, width = adapters.shape

        def vectors(start: int, step: int, size: int) -> Tensor:
            columns = (groups[:, None] * step + torch.arange(size, device=x.device)).flatten() + (
                column + start
            )
            present = columns < width
            taken = adapters.flatten(0, 1).index_select(1, torch.where(present, columns, 0))
            return torch.where(present, taken, 0.0).unflatten(1, (-1, size)).permute(1, 0, 2)

        own_slot = rows[:, ADAPTER, None] == torch.arange(slots * rank, device=x.device) // rank
        shrunk = torch.bmm(x, vectors(self.shrink_at, self.shrink_step, self.inputs).transpose(1, 2))
        expanding = vectors(self.expand_at, self.expand_step, self.outputs)
        return torch.bmm(torch.where(own_slot, shrunk, 0.0), expanding)


@dataclass(frozen=True)
class AdaptedExperts(Experts, name="adapted_experts"):
    """From `column` on come the factors of gate, up and down. Each has, expert by expert, A and then B.

    Those columns are most of a model's. If no adapter changes an expert, `adapters` ends before them.
    """

    scalars: ClassVar[tuple[str, ...]] = ("column",)

    def inputs(self) -> dict[str, TensorType]:
        return super().inputs() | {"rows": ROW_TABLE, "adapters": ADAPTERS}

    def low_rank(self, name: str) -> tuple[int, LowRank]:
        """Returns how far after `column` the factors of the stack `name` start, and their layout."""
        index = [stack.name for stack in self.stacks].index(name)
        _, outputs, inputs, _ = self.stacks[index]
        step = inputs + outputs
        return index * self.routing.experts * step, LowRank(inputs, outputs, 0, step, inputs, step)

    def _adapted(
        self, y: Tensor, x: Tensor, stack: Stack, experts: slice, rows: Tensor | slice, operands: dict
    ) -> Tensor:
        offset, low_rank = self.low_rank(stack.name)
        groups = torch.arange(experts.start, experts.stop, device=x.device)
        table, column = operands["rows"][rows], operands["column"] + offset
        return y + low_rank.reference(x, groups, table, operands["adapters"], column)


@dataclass(frozen=True)
class AdaptedLatentAttention(LatentAttention, name="adapted_latent_attention"):
    """From `column` on come the factors of `weight`: A, and then B.

    The cache holds latents, which come before that matrix, so the factors do not change it.
    """

    scalars: ClassVar[tuple[str, ...]] = ("layer", "decode_rows", "column")

    def inputs(self) -> dict[str, TensorType]:
        return super().inputs() | {"adapters": ADAPTERS}

    @property
    def for_queries(self) -> LowRank:
        """Queries go through the keys' rows of the matrix backwards, so through B first."""
        return LowRank(self.key_dim, self.latent_dim, self.latent_dim, self.key_dim + self.value_dim, 0, 0)

    @property
    def for_values(self) -> LowRank:
        first_value = self.latent_dim + self.key_dim
        return LowRank(self.latent_dim, self.value_dim, 0, 0, first_value, self.key_dim + self.value_dim)

    def _absorb(self, q: Tensor, operands: dict) -> Tensor:
        return super()._absorb(q, operands) + self._delta(self.for_queries, q, operands)

    def _expand(self, latents: Tensor, operands: dict) -> Tensor:
        return super()._expand(latents, operands) + self._delta(self.for_values, latents, operands)

    def _delta(self, low_rank: LowRank, x: Tensor, operands: dict) -> Tensor:
        heads = torch.arange(self.heads, device=x.device)
        return low_rank.reference(x, heads, operands["rows"], operands["adapters"], operands["column"])
