"""The blocks of DeepSeek V3: latent attention, and experts chosen in groups beside a shared one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...layers import Block, LatentAttention, Residual, RmsNorm
from ..sigmoid_routed import SigmoidRouted

#: transformers uses this epsilon in the norms of the latents, whatever `rms_norm_eps` is.
_LATENT_EPS = 1e-6


@dataclass(frozen=True)
class DeepseekV3(SigmoidRouted):
    """`head_dim` is the rotated part of a key, which all heads share."""

    latent_dim: int = 0
    #: With 0, one matrix makes the queries, and they have no latent.
    query_latent_dim: int = 0
    key_dim: int = 0
    value_dim: int = 0
    interleaved: bool = True
    #: It multiplies the usual scale of the attention scores.
    sharpness: float = 1.0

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

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for key, value, least, most in (
            ("kv_lora_rank", self.latent_dim, 1, 1024),
            ("q_lora_rank", self.query_latent_dim, 0, 2**16),
            ("qk_nope_head_dim", self.key_dim, 1, 512),
            ("v_head_dim", self.value_dim, 1, 512),
        ):
            if not least <= value <= most:
                yield f"{key} is {value}, and must be from {least} to {most}"
        if self.sharpness <= 0 or self.rope.dim != self.head_dim or self.windowed_layers:
            yield "latent attention needs a positive scale, RoPE on all of head_dim, and no window"
