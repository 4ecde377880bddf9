"""Causal attention with grouped queries and RoPE, over a paged cache."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from .. import ops
from ..tensor_names import KV_SCALE, QKV
from .base import Layer, PagedKv, SeededSize, Step
from .context import ModelContext
from .network import Branch
from .norms import RmsNorm
from .projection import Projection

_SINKS = ".attn_sinks.weight"


@dataclass(frozen=True)
class Attention(Branch):
    layer: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: ops.RopeTable
    #: The scores are multiplied by this before the softmax.
    scale: float
    #: A token sees this many positions, its own included, or all of them if it is 0.
    window: int = 0
    #: These linears have a bias. They are named like "attn_q".
    biases: tuple[str, ...] = ()
    #: Before RoPE, q and k may each have a norm over every head alone, or one over all heads together.
    head_norms: tuple[RmsNorm, ...] = ()
    whole_norms: tuple[RmsNorm, ...] = ()
    #: `ops.Qkv` explains these four.
    gated: bool = False
    query_growth: tuple[float, int] | None = None
    norms_values: bool = False
    keys_are_values: bool = False
    #: A layer without k and v of its own reads the cache of this earlier block.
    source: int | None = None
    #: With sinks, each head has a learned score that takes a share of its softmax.
    sinks: bool = False
    output_multiplier: float = 1.0
    #: q, k and v read this many inputs, or `hidden_size` if it is 0.
    input_size: int = 0

    @property
    def kv_matrices(self) -> int:
        """How many of the matrices k and v this layer has."""
        if self.borrows_state():
            return 0
        return 1 if self.keys_are_values else 2

    @property
    def qkv(self) -> Projection:
        # A gated layer's q also gives a gate for each head.
        counts = 2 * self.heads if self.gated else self.heads, *[self.kv_heads] * self.kv_matrices
        outputs = {name: count * self.head_dim for name, count in zip(QKV, counts, strict=False)}
        return Projection.in_block(
            self.layer, "attn_qkv", self.input_size or self.hidden_size, outputs, self.biases
        )

    @property
    def output(self) -> Projection:
        inputs, outputs = self.heads * self.head_dim, {"attn_output": self.hidden_size}
        projection = Projection.in_block(self.layer, "attn_output", inputs, outputs, self.biases)
        return replace(projection, multiplier=self.output_multiplier)

    def children(self) -> tuple[Layer, ...]:
        return self.qkv, *self.head_norms, *self.whole_norms, self.output

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {f"blk.{self.layer}{_SINKS}": (self.heads,)} if self.sinks else {}

    def seeded_sizes(self, blocks: int) -> dict[str, SeededSize]:
        # Large queries keep attention far from uniform, so that a fault in it shows.
        return {f"blk.{self.layer}.attn_q": SeededSize(2.0), self.output.name: SeededSize(blocks**-0.5)}

    def state(self) -> tuple[int, PagedKv] | None:
        return (self.layer, PagedKv(self.kv_heads, self.head_dim, self.window)) if self.kv_matrices else None

    def borrows_state(self) -> bool:
        return self.source is not None

    def sees_ahead(self, step: Step) -> bool:
        two_way = step.pictures and step.pictures.use.two_way
        return two_way == "all" or (two_way == "windowed" and self.window > 0)

    def __call__(
        self, model: ModelContext, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        qkv = self.qkv(model, step, x, norm)
        if self.whole_norms:
            (q_norm, k_norm), (q, k, v) = self.whole_norms, (matrix.outputs for matrix in self.qkv.matrices)
            op = ops.NormQk((q, k, v), model.numerics.dtype, q_norm.setting(model))
            qkv = model.apply(
                q_norm.name, op, x=qkv, q_norm=q_norm.weight(model), k_norm=k_norm.weight(model)
            )
        return self.output(model, step, self._attend(model, step, qkv), residual=residual)

    def _attend(self, model: ModelContext, step: Step, qkv: Tensor) -> Tensor:
        blk, owner = f"blk.{self.layer}", self.layer if self.source is None else self.source
        inputs = ops.Qkv(
            rope_dim=2 * len(self.rope.frequencies),
            norm=self.head_norms[0].setting(model) if self.head_norms else None,
            norms_values=self.norms_values,
            gated=self.gated,
            query_growth=self.query_growth,
            kv_matrices=self.kv_matrices,
        )
        sinks = model.dtype_of(blk + _SINKS) if self.sinks else None
        softmax = ops.Softmax(self.scale, self.window, sinks, sees_ahead=self.sees_ahead(step))
        sizes = self.heads, self.kv_heads, self.head_dim
        op = ops.Attention(*sizes, model.numerics.dtype, inputs, softmax, kv_cache(model, owner))
        norms = zip(("q_norm", "k_norm"), self.head_norms, strict=False)
        operands = {"qkv": qkv} | {key: norm.weight(model) for key, norm in norms}
        if self.sinks:
            operands["sinks"] = model.parameter(blk + _SINKS)
        return attend(model, step, f"{blk}.attention", op, owner, self.rope, operands)


def kv_cache(model: ModelContext, layer: int) -> ops.KvCache:
    scale, numerics = model.tensors.get(f"blk.{layer}{KV_SCALE}"), model.numerics
    scales = 0 if scale is None else 1 + len(scale.type.shape)
    layers = model.layout.places[layer].layers
    return ops.KvCache(numerics.kv_dtype, layers, numerics.page_size, scales, model.layout.parts)


def attend(
    model: ModelContext,
    step: Step,
    site: str,
    op: ops.PagedAttention | ops.Indexer,
    owner: int,
    rope: ops.RopeTable,
    operands: dict[str, Tensor],
) -> Tensor:
    """Calls `op` on the cache of the block `owner`."""
    if rope not in step.rope_tables:
        own, places = (
            step.pictures.use.rope(rope) if step.pictures else rope,
            step.pictures and step.pictures.places,
        )
        step.rope_tables[rope] = own(rows=step.rows, **{"places": places} if own.axes else {})
    if op.cache.scales:
        operands["kv_scale"] = model.parameter(f"blk.{owner}{KV_SCALE}")
    return model.apply_with_state(site, op, step, owner, rope=step.rope_tables[rope], **operands)
