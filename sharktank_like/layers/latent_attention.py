"""Latent attention: low-rank queries, keys and values, of which only the latent is cached."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from .. import ops
from ..tensor_names import WEIGHT
from .attention import attend, kv_cache
from .base import Layer, MatrixTraits, PagedKv, SeededSize, Step
from .context import ModelContext
from .indexer import Indexer
from .network import Branch
from .norms import RmsNorm
from .projection import Projection


@dataclass(frozen=True)
class LatentAttention(Branch):
    layer: int
    hidden_size: int
    heads: int
    #: A head's key has `key_dim` elements beside those that RoPE rotates.
    key_dim: int
    value_dim: int
    #: Each norm has the size of its latent. Without `query_norm`, a single matrix makes the queries.
    query_norm: RmsNorm | None
    latent_norm: RmsNorm
    rope: ops.RopeTable
    interleaved: bool
    scale: float
    biases: tuple[str, ...] = ()
    #: With an indexer, attention is sparse. It needs a `query_norm`.
    indexer: Indexer | None = None

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def expansion(self) -> str:
        """The name of the matrix that expands the latent to keys and values."""
        return f"blk.{self.layer}.attn_kv_b"

    @property
    def projections(self) -> list[Projection]:
        """The projection to the latent, that to the output, and the one or two that make the queries."""
        queries = self.heads * (self.key_dim + self.rope_dim)
        shapes = {
            "attn_kv_a_mqa": (self.hidden_size, self.latent_norm.size + self.rope_dim),
            "attn_output": (self.heads * self.value_dim, self.hidden_size),
        }
        if norm := self.query_norm:
            shapes |= {"attn_q_a": (self.hidden_size, norm.size), "attn_q_b": (norm.size, queries)}
        else:
            shapes["attn_q"] = (self.hidden_size, queries)
        return [
            Projection.in_block(self.layer, name, inputs, {name: outputs}, self.biases)
            for name, (inputs, outputs) in shapes.items()
        ]

    def children(self) -> tuple[Layer | None, ...]:
        latent, output, *queries = self.projections
        return *queries, self.query_norm, latent, self.latent_norm, self.indexer, output

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {
            self.expansion + WEIGHT: (self.heads * (self.key_dim + self.value_dim), self.latent_norm.size)
        }

    def matrix_traits(self) -> dict[str, MatrixTraits]:
        # Kernels also read the expansion transposed, which no quantized format allows.
        return {self.expansion: MatrixTraits(unquantized=True, adapted_by_op=True)}

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        block = f"blk.{self.layer}"
        return {f"{block}.attn_q": SeededSize(2.0), f"{block}.attn_output": SeededSize(blocks**-0.5)}

    def state(self) -> tuple[int, PagedKv]:
        index_dim = self.indexer.head_dim if self.indexer else 0
        return self.layer, PagedKv(1, self.latent_norm.size + self.rope_dim + index_dim, latent=True)

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        latent, output, *queries = self.projections
        first = queries[0](model, step, x, norm)
        q = queries[1](model, step, first, self.query_norm) if self.query_norm else first
        kind = ops.LatentAttention if step.adapters is None else ops.AdaptedLatentAttention
        op = kind(
            self.heads, self.latent_norm.size, self.key_dim, self.rope_dim, self.value_dim,
            model.numerics.dtype, kv_cache(model, self.layer),
            model.weight_format(self.expansion).storage, self.scale,
            self.latent_norm.setting(model), self.interleaved,
        )  # fmt: skip
        operands: dict[str, Any] = {"q": q, "kv": latent(model, step, x, norm)}
        if self.indexer:
            op = replace(op, picked=self.indexer.picked, index_dim=self.indexer.head_dim)
            operands["picks"] = self.indexer(model, step, x, norm, first, self.query_norm)
        operands |= {"norm": self.latent_norm.weight(model), **model.matrix(self.expansion)}
        if step.adapters is not None:
            operands |= {"adapters": step.adapters, "column": model.lora_sites[self.expansion][0]}
        out = attend(model, step, f"blk.{self.layer}.attention", op, self.layer, self.rope, operands)
        return output(model, step, out, residual=residual)
