"""Causal attention with grouped queries and RoPE, over a paged cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor

from .. import ops
from .base import KV_SCALE, Layer, PagedKv, Step
from .network import Branch
from .norms import RmsNorm
from .projection import Projection

if TYPE_CHECKING:
    from ..model.transformer import Transformer

QKV, OUTPUT = ("attn_q", "attn_k", "attn_v"), ("attn_output",)
_SINKS = ".attn_sinks.weight"


@dataclass(frozen=True)
class Attention(Branch):
    layer: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: ops.RopeTable
    #: Multiplies the scores.
    scale: float
    #: How many positions, its own included, a token sees. 0 is all.
    window: int = 0
    #: The linears that have a bias, such as "attn_q".
    biases: tuple[str, ...] = ()
    #: For each head of q and of k, before RoPE.
    head_norms: tuple[RmsNorm, ...] = ()
    #: The same over all heads at once.
    whole_norms: tuple[RmsNorm, ...] = ()
    #: See `ops.Attention`.
    gated: bool = False
    query_growth: tuple[float, int] | None = None
    norms_values: bool = False
    keys_are_values: bool = False
    #: The earlier block whose cache it reads, if it has no k and v of its own.
    source: int | None = None
    #: Whether each head has a learned score that takes a share of its softmax.
    sinks: bool = False
    #: Of its output.
    multiplier: float = 1.0
    #: Of q, k and v, if that is not `width`.
    inputs: int = 0

    @property
    def kv_parts(self) -> int:
        return 0 if self.source is not None else 2 - self.keys_are_values

    @property
    def qkv(self) -> Projection:
        counts = self.heads * (1 + self.gated), *[self.kv_heads] * self.kv_parts
        outputs = {name: count * self.head_dim for name, count in zip(QKV, counts, strict=False)}
        return Projection.in_block(self.layer, "attn_qkv", self.inputs or self.width, outputs, self.biases)

    @property
    def output(self) -> Projection:
        inputs, outputs = self.heads * self.head_dim, {"attn_output": self.width}
        projection = Projection.in_block(self.layer, "attn_output", inputs, outputs, self.biases)
        return replace(projection, multiplier=self.multiplier)

    def parts(self) -> tuple[Layer, ...]:
        return self.qkv, *self.head_norms, *self.whole_norms, self.output

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {f"blk.{self.layer}{_SINKS}": (self.heads,)} if self.sinks else {}

    def state(self) -> tuple[int, PagedKv] | None:
        return (self.layer, PagedKv(self.kv_heads, self.head_dim, self.window)) if self.kv_parts else None

    def __call__(
        self, model: Transformer, step: Step, x: Tensor, norm: RmsNorm | None, residual: Tensor | None
    ) -> Tensor:
        qkv = self.qkv(model, step, x, norm)
        if self.whole_norms:
            (q_norm, k_norm), (q, k, v) = self.whole_norms, (matrix.outputs for matrix in self.qkv.matrices)
            op = ops.NormQk((q, k, v), model.numerics.dtype, q_norm.setting(model))
            qkv = model.apply(
                q_norm.name, op, x=qkv, q_norm=q_norm.weight(model), k_norm=k_norm.weight(model)
            )
        return self.output(model, step, self._attend(model, step, qkv), residual=residual)

    def _attend(self, model: Transformer, step: Step, qkv: Tensor) -> Tensor:
        blk, numerics = f"blk.{self.layer}", model.numerics
        owner = self.layer if self.source is None else self.source
        op = ops.Attention(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            rope_dim=2 * len(self.rope.frequencies),
            layers=model.layout.places[owner].layers,
            page_size=numerics.page_size,
            dtype=numerics.dtype,
            kv_dtype=numerics.kv_dtype,
            scale=self.scale,
            window=self.window,
            qk_norm=self.head_norms[0].setting(model) if self.head_norms else None,
            kv_scales=kv_scales(model, owner),
            sinks=model.checkpoint.tensors[blk + _SINKS].type.dtype if self.sinks else None,
            gated=self.gated,
            query_growth=self.query_growth,
            kv_parts=self.kv_parts,
            norms_values=self.norms_values,
            parts=model.layout.parts,
        )
        norms = zip(("q_norm", "k_norm"), self.head_norms, strict=False)
        operands = {"qkv": qkv} | {key: norm.weight(model) for key, norm in norms}
        if self.sinks:
            operands["sinks"] = model.parameter(blk + _SINKS)
        return attend(model, step, f"{blk}.attention", op, owner, self.rope, operands)


def kv_scales(model: Transformer, layer: int) -> int:
    scale = model.checkpoint.tensors.get(f"blk.{layer}{KV_SCALE}")
    return 0 if scale is None else 1 + len(scale.type.shape)


def attend(
    model: Transformer,
    step: Step,
    site: str,
    op: ops.PagedAttention,
    owner: int,
    rope: ops.RopeTable,
    operands: dict[str, Tensor],
) -> Tensor:
    """Calls `op` on the cache of the block `owner`."""
    if rope not in step.rope_tables:
        step.rope_tables[rope] = rope(rows=step.rows)
    if op.kv_scales:
        operands["kv_scale"] = model.parameter(f"blk.{owner}{KV_SCALE}")
    return model.apply_with_state(site, op, step, owner, rope=step.rope_tables[rope], **operands)
