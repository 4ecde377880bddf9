"""The blocks of Qwen3.5: gated delta nets in most layers, and gated attention in the rest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...layers import Attention, Block, DeltaNet, Experts, GatedMlp, Residual
from .. import qwen3, recurrent, sparse

#: Maps each of our fields to its key in config.json and to transformers' default.
DELTA_NET_SIZES = {
    "key_heads": ("linear_num_key_heads", 16),
    "value_heads": ("linear_num_value_heads", 32),
    "key_dim": ("linear_key_head_dim", 128),
    "value_dim": ("linear_value_head_dim", 128),
    "taps": ("linear_conv_kernel_dim", 4),
}


@dataclass(frozen=True)
class Qwen35(recurrent.Hybrid, qwen3.Qwen3):
    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    #: Whether value head `j` uses key head `j % key_heads`, as in GGUF. Otherwise neighbours share one.
    tiled: bool = False

    def block(self, layer: int) -> Block:
        mixer = self.delta_net(layer) if layer in self.recurrent_layers else self.attention(layer)
        return (
            Residual(self.norm(f"blk.{layer}.attn_norm"), mixer),
            Residual(self.norm(f"blk.{layer}.post_attention_norm"), self.mlp(layer)),
        )

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), gated=True)

    def delta_net(self, layer: int) -> DeltaNet:
        sizes = self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.taps
        return DeltaNet(
            layer, self.hidden_size, *sizes, self.norm(f"blk.{layer}.ssm_norm", self.value_dim), self.tiled
        )

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for name, (key, _) in DELTA_NET_SIZES.items():
            if not 1 <= getattr(self, name) <= 256:
                yield f"{key} is {getattr(self, name)}, and must be from 1 to 256"
        if self.value_heads % self.key_heads:
            yield f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly"
        if self.activation != "silu":
            yield "the activation must be silu"


@dataclass(frozen=True)
class Qwen35Moe(sparse.Sparse, Qwen35):
    def mixture(self, layer: int) -> Experts:
        shared = GatedMlp(layer, self.hidden_size, self.intermediate_size, self.activation, suffix="_shexp")
        return replace(super().mixture(layer), shared=shared, gates_shared=True)
