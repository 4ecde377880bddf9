"""The blocks of Gemma 4: two sizes of head, shared caches, per-layer embeddings, and perhaps experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...layers import Attention, Block, Embedding, Experts, GatedMlp, Network, Residual, RmsNorm
from ...layers.layer_inputs import EmbeddingWithLayerInputs, LayerInput
from ...layers.network import Branch, Parallel
from ...layers.rope import RopeConfig
from ...model.config import ModelConfig
from .. import sparse


@dataclass(frozen=True)
class Gemma4(sparse.Sparse):
    """`head_dim`, `kv_heads` and `rope` are those of the windowed layers. It is dense if `experts` is 0."""

    full_head_dim: int = 0
    full_kv_heads: int = 0
    full_rope: RopeConfig = RopeConfig(1.0, 0)  # noqa: RUF009
    #: RoPE rotates this many pairs of a head in the full layers, and leaves the others as they are.
    turning_pairs: int = 0
    #: Whether the full layers have one projection for k and v.
    keys_are_values: bool = False
    #: This many layers at the end have no cache, and read that of the last earlier layer of their kind.
    sharing_layers: int = 0
    #: Whether the layers that share a cache have an MLP of twice the size.
    double_mlp: bool = False
    layer_input_size: int = 0
    logit_cap: float = 0.0
    may_be_dense = True

    def embedding(self) -> Embedding:
        sizes = "token_embd", self.vocab_size, self.hidden_size, self.hidden_size**0.5
        if self.layer_input_size:
            return EmbeddingWithLayerInputs(*sizes, self.layers, self.layer_input_size)
        return Embedding(*sizes)

    def block(self, layer: int) -> Block:
        def norm(name: str) -> RmsNorm:
            # Norms end its branches, so it is they that keep a seeded model's stream from growing.
            gain = self.layers**-0.5 if name.startswith("post_") else 1.0
            return replace(self.norm(f"blk.{layer}.{name}"), seeded_gain=gain)

        mlp = self.mlp(layer)
        if self.experts:
            dense = Residual(norm("ffn_norm"), mlp, norm("post_ffw_norm_1"))
            mlp = Parallel(
                (dense, Residual(norm("pre_ffw_norm_2"), self.mixture(layer), norm("post_ffw_norm_2")))
            )
        block = [
            Residual(norm("attn_norm"), self.attention(layer), norm("post_attention_norm")),
            Residual(None if self.experts else norm("ffn_norm"), mlp, norm("post_ffw_norm")),
        ]
        if self.layer_input_size:
            shared = self.norm("token_embd_norm", self.layer_input_size)
            branch = LayerInput(layer, self.layers, self.hidden_size, shared, self.activation)
            block.append(Residual(None, branch, norm("post_norm")))
        return *block[:-1], replace(block[-1], scale=f"blk.{layer}.layer_output_scale.weight")

    def attention(self, layer: int) -> Attention:
        attention = replace(super().attention(layer), scale=1.0, norms_values=True)
        source = self.source(layer)
        if layer not in self.windowed_layers:
            table = self.full_rope.table()
            turns = tuple(each if i < self.turning_pairs else 0.0 for i, each in enumerate(table.frequencies))
            attention = replace(
                attention,
                kv_heads=self.full_kv_heads,
                head_dim=self.full_head_dim,
                rope=replace(table, frequencies=turns),
                keys_are_values=self.keys_are_values,
            )
        parts = "qk" if source is None else "q"
        norms = tuple(self.norm(f"blk.{layer}.attn_{part}_norm", attention.head_dim) for part in parts)
        # Its scores have no scale, so a seeded model has that in the norm of q.
        q_norm = replace(norms[0], seeded_gain=2 * attention.head_dim**-0.5)
        return replace(attention, head_norms=(q_norm, *norms[1:]), source=source)

    def source(self, layer: int) -> int | None:
        """Returns the layer whose cache `layer` reads, or None if it has its own."""
        first, windowed = self.layers - self.sharing_layers, layer in self.windowed_layers
        alike = (each for each in reversed(range(first)) if (each in self.windowed_layers) == windowed)
        return next(alike, None) if layer >= first else None

    def mlp(self, layer: int) -> Branch:
        inner = self.intermediate_size
        if self.double_mlp and self.source(layer) is not None:
            inner *= 2
        return GatedMlp(layer, self.hidden_size, inner, self.activation)

    def mixture(self, layer: int) -> Experts:
        return replace(
            super().mixture(layer), router_norm=self.norm(f"blk.{layer}.ffn_gate_norm"), scaled=True
        )

    def build_network(self) -> Network:
        return replace(super().build_network(), logit_cap=self.logit_cap)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        full = replace(self, head_dim=self.full_head_dim, kv_heads=self.full_kv_heads, rope=self.full_rope)
        yield from (f"in full layers, {each}" for each in ModelConfig.problems(full))
        if self.full_rope.long_divisors or self.rope.long_divisors:
            yield "RoPE cannot be longrope"
        if not 0 <= self.sharing_layers < self.layers or any(
            self.source(layer) is None for layer in range(self.layers - self.sharing_layers, self.layers)
        ):
            yield "each layer that shares a cache needs an earlier one of its kind that has its own"
        if not 0 <= self.layer_input_size <= 4096 or self.logit_cap < 0:
            yield "the per-layer inputs must have from 0 to 4096 elements, and the logits' cap be positive"
