"""The blocks of DeepSeek V3: latent attention, and experts chosen in groups beside a shared one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...layers import Block, GatedMlp, LatentAttention, Residual, RmsNorm
from ...layers.network import Branch
from ...ops import Routing
from .. import llama, sparse

#: transformers uses this epsilon in the norms of the latents, whatever `rms_norm_eps` is.
_LATENT_EPS = 1e-6


@dataclass(frozen=True)
class DeepseekV3(sparse.Sparse):
    """`head_dim` is the rotated part of a key, which all heads share."""

    latent_dim: int = 0
    #: With 0, one matrix makes the queries, and they have no latent.
    query_latent_dim: int = 0
    key_dim: int = 0
    value_dim: int = 0
    interleaved: bool = True
    #: It multiplies the usual scale of the attention scores.
    sharpness: float = 1.0
    dense_layers: tuple[int, ...] = ()
    shared_experts: int = 1
    expert_groups: int = 1
    chosen_groups: int = 1
    normalized: bool = True
    expert_scale: float = 1.0

    def block(self, layer: int) -> Block:
        return (
            Residual(self.norm(f"blk.{layer}.attn_norm"), self.latent_attention(layer)),
            Residual(self.norm(f"blk.{layer}.ffn_norm"), self.mlp(layer)),
        )

    def latent_attention(self, layer: int) -> LatentAttention:
        def norm(name: str, size: int) -> RmsNorm:
            return RmsNorm(f"blk.{layer}.{name}", size, _LATENT_EPS)

        return LatentAttention(
            layer, self.hidden_size, self.heads, self.key_dim, self.value_dim,
            norm("attn_q_a_norm", self.query_latent_dim) if self.query_latent_dim else None,
            norm("attn_kv_a_norm", self.latent_dim), self.rope.table(), self.interleaved,
            self.sharpness * (self.key_dim + self.head_dim) ** -0.5, self.biases,
        )  # fmt: skip

    def mlp(self, layer: int) -> Branch:
        if layer in self.dense_layers:
            return llama.Llama.mlp(self, layer)
        choice = self.normalized, self.expert_groups, self.chosen_groups, self.expert_scale
        inner = self.shared_experts * self.expert_size
        return replace(
            self.mixture(layer),
            routing=Routing(self.experts, self.chosen_experts, "sigmoid", *choice),
            has_preference=True,
            shared=GatedMlp(layer, self.hidden_size, inner, self.activation, suffix="_shexp")
            if inner
            else None,
        )

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for key, value, least, most in (
            ("kv_lora_rank", self.latent_dim, 1, 1024),
            ("q_lora_rank", self.query_latent_dim, 0, 2**16),
            ("n_shared_experts", self.shared_experts, 0, 64),
            ("qk_nope_head_dim", self.key_dim, 1, 512),
            ("v_head_dim", self.value_dim, 1, 512),
        ):
            if not least <= value <= most:
                yield f"{key} is {value}, and must be from {least} to {most}"
        groups, chosen = self.expert_groups, self.chosen_groups
        if not 1 <= chosen <= groups or self.experts % groups or self.experts < 2 * groups:
            yield f"{self.experts} experts cannot form {groups} groups of which {chosen} are chosen"
        elif self.chosen_experts > self.experts // groups * chosen:
            yield f"{chosen} groups do not have {self.chosen_experts} experts to choose"
        if self.sharpness <= 0 or self.rope.dim != self.head_dim or self.windowed_layers:
            yield "latent attention needs a positive scale, RoPE on all of head_dim, and no window"
