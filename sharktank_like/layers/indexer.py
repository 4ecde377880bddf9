"""The indexer of sparse attention, which picks the keys that latent attention reads."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from .. import ops
from ..tensor_names import BIAS, WEIGHT
from .attention import attend, kv_cache
from .base import Layer, MatrixTraits, Step
from .context import ModelContext
from .norms import RmsNorm
from .projection import Projection

#: transformers uses this epsilon in the keys' norm, whatever the config says.
_EPS = 1e-6


@dataclass(frozen=True)
class Indexer(Layer):
    """`ops.Indexer` explains the fields."""

    layer: int
    hidden_size: int
    query_latent_dim: int
    heads: int
    head_dim: int
    picked: int
    longest: int
    held_dim: int
    rope: ops.RopeTable
    interleaved: bool
    #: A layer that shares has no weights, and takes the picks of the last one that has.
    shares: bool = False

    @property
    def projections(self) -> list[Projection]:
        """The projections to the queries, to the key and to the heads' weights."""
        shapes = {
            "indexer.attn_q_b": (self.query_latent_dim, self.heads * self.head_dim),
            "indexer.attn_k": (self.hidden_size, self.head_dim),
            "indexer.proj": (self.hidden_size, self.heads),
        }
        q, key, weights = (
            Projection.in_block(self.layer, name, inputs, {name: outputs}, ())
            for name, (inputs, outputs) in shapes.items()
        )
        return [q, key, replace(weights, out_dtype="f32")]

    @property
    def _norm(self) -> dict[str, str]:
        """The tensors of the keys' layer norm, by the name of their operand."""
        name = f"blk.{self.layer}.indexer.k_norm"
        return {"norm": name + WEIGHT, "norm_bias": name + BIAS}

    def children(self) -> tuple[Layer, ...]:
        return () if self.shares else tuple(self.projections)

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {} if self.shares else dict.fromkeys(self._norm.values(), (self.head_dim,))

    def matrix_traits(self) -> dict[str, MatrixTraits]:
        return {} if self.shares else {self.projections[2].name: MatrixTraits(is_router=True)}

    def borrows_state(self) -> bool:
        return self.shares

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, latent: Tensor,
        latent_norm: RmsNorm | None,
    ) -> Tensor:  # fmt: skip
        """Returns the positions that each row attends to. `latent` is that of the queries."""
        if not self.shares:
            q, key, weights = self.projections
            operands = {name: model.parameter(tensor) for name, tensor in self._norm.items()}
            operands["q"] = q(model, step, latent, latent_norm)
            operands |= {"key": key(model, step, x, norm), "weights": weights(model, step, x, norm)}
            weight_dtype, bias_dtype = map(model.dtype_of, self._norm.values())
            op = ops.Indexer(
                self.heads, self.head_dim, 2 * len(self.rope.frequencies), self.picked, self.longest,
                self.held_dim, model.numerics.dtype, replace(kv_cache(model, self.layer), scales=0), _EPS,
                (weight_dtype, bias_dtype), self.interleaved,
            )  # fmt: skip
            site = f"blk.{self.layer}.indexer"
            step.extras["picks"] = attend(model, step, site, op, self.layer, self.rope, operands)
        return step.extras["picks"]
