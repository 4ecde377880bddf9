"""What a bundle is timed against on a GPU: transformers, and a plain-torch fp8 Llama in CUDA graphs.

Both take the eager model's own weights. Each `*_step` returns a function that runs one step and brings its
tokens to Python.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharktank_like.families import FAMILIES
from sharktank_like.model.transformer import Transformer
from sharktank_like.tensor_names import DOWN, GATE_UP, OUTPUT, QKV

Step = Callable[[], object]


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps)


def _fp8_linear(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
    rows = x.flatten(0, 1).float()
    row_scale = rows.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    rounded = (rows / row_scale).to(codes.dtype)
    out = torch._scaled_mm(
        rounded, codes.T, row_scale, scale.T, out_dtype=torch.bfloat16, use_fast_accum=True
    )
    return out.unflatten(0, x.shape[:2])


@torch.compile(dynamic=False)
def _project(x: Tensor, w: dict, cos: Tensor, sin: Tensor, heads: int, eps: float) -> tuple[Tensor, Tensor]:
    """Queries, and keys and values stacked, as `[batch, length, heads, head_dim]`."""
    qkv = _fp8_linear(_norm(x, w["attn_norm"], eps), *w["attn_qkv"]).unflatten(-1, (-1, 2 * cos.shape[-1]))
    q, k, v = qkv.split([heads, (qkv.shape[2] - heads) // 2, (qkv.shape[2] - heads) // 2], dim=2)

    def rotate(t: Tensor) -> Tensor:
        low, high = t.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(t.dtype)

    return rotate(q), torch.stack([rotate(k), v])


@torch.compile(dynamic=False)
def _mix(x: Tensor, attended: Tensor, w: dict, eps: float) -> Tensor:
    x = x + _fp8_linear(attended, *w["attn_output"])
    gate, up = _fp8_linear(_norm(x, w["ffn_norm"], eps), *w["ffn_gate_up"]).chunk(2, -1)
    return x + _fp8_linear(F.silu(gate.float()) * up, *w["ffn_down"])


class PlainTorch:
    """`_scaled_mm` on fused matrices, compiled norms and rounding, and SDPA on a dense bf16 cache."""

    def __init__(self, eager: Transformer) -> None:
        self.config, self.get = eager.config, eager.parameter
        self.frequencies = torch.tensor(self.config.rope.table().frequencies, device="cuda")
        self.layers = [self._layer(f"blk.{i}") for i in range(self.config.layers)]

    def _layer(self, blk: str) -> dict[str, Any]:
        def joined(names: tuple[str, ...], suffix: str) -> Tensor:
            return torch.cat([self.get(f"{blk}.{name}.weight:{suffix}") for name in names])

        norms = {name: self.get(f"{blk}.{name}.weight") for name in ("attn_norm", "ffn_norm")}
        groups = {"attn_qkv": QKV, "attn_output": OUTPUT, "ffn_gate_up": GATE_UP, "ffn_down": DOWN}
        return norms | {group: (joined(names, "qs"), joined(names, "d")) for group, names in groups.items()}

    def new_cache(self, batch: int, length: int) -> Tensor:
        shape = (self.config.layers, 2, batch, length, self.config.kv_heads, self.config.head_dim)
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    @torch.no_grad()
    def forward(self, tokens: Tensor, cache: Tensor, start: int) -> Tensor:
        """The last position's logits, for a whole prompt or for one token after `start` others."""
        config, (batch, length) = self.config, tokens.shape
        angles = torch.arange(start, start + length, device="cuda")[:, None, None] * self.frequencies
        x, cos, sin = F.embedding(tokens, self.get("token_embd.weight")), angles.cos(), angles.sin()
        for w, held in zip(self.layers, cache, strict=True):
            q, held[:, :, start : start + length] = _project(x, w, cos, sin, config.heads, config.norm_eps)
            keys, values = held[:, :, : start + length].transpose(2, 3)
            out = F.scaled_dot_product_attention(
                q.transpose(1, 2), keys, values, is_causal=length > 1, enable_gqa=True
            )
            x = _mix(x, out.transpose(1, 2).reshape(batch, length, -1), w, config.norm_eps)
        last = _norm(x[:, -1], self.get("output_norm.weight"), config.norm_eps).to(x.dtype)
        return F.linear(last, self.get("output.weight"))

    def step(self, tokens: Tensor, start: int) -> Step:
        """Every step is at the same position, which a CUDA graph with no mask needs and which favours it."""
        cache, graph = self.new_cache(len(tokens), start + tokens.shape[1]), torch.cuda.CUDAGraph()
        self.forward(tokens, cache, start)
        with torch.cuda.graph(graph):
            chosen = self.forward(tokens, cache, start).argmax(-1)
        return lambda held=cache: (graph.replay(), chosen.tolist())


class Transformers:
    """`LlamaForCausalLM` in bf16, decoding from a static cache under `torch.compile`."""

    def __init__(self, eager: Transformer) -> None:
        from transformers import AutoModelForCausalLM, LlamaConfig

        c, get = eager.config, eager.parameter
        rope = {"rope_type": "llama3", "rope_theta": c.rope.theta, "factor": c.rope.factor}
        rope |= {"low_freq_factor": c.rope.low_freq_factor, "high_freq_factor": c.rope.high_freq_factor}
        config = LlamaConfig(
            vocab_size=c.vocab_size, hidden_size=c.hidden_size, intermediate_size=c.intermediate_size,
            num_hidden_layers=c.layers, num_attention_heads=c.heads, num_key_value_heads=c.kv_heads,
            rms_norm_eps=c.norm_eps, max_position_embeddings=c.max_seq_len,
            rope_parameters=rope | {"original_max_position_embeddings": c.rope.original_max_len},
        )  # fmt: skip
        with torch.device("cuda"):
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

        def values(name: str) -> Tensor:
            if name in eager.checkpoint.tensors:
                return get(name)
            return (get(f"{name}:qs").float() * get(f"{name}:d")).bfloat16()

        state = {FAMILIES["llama"].source_name(name): values(name) for name in c.tensor_shapes()}
        self.model.load_state_dict(state, assign=True)

    @torch.no_grad()
    def logits(self, tokens: Tensor, **cache: Any) -> Tensor:
        return self.model(tokens, logits_to_keep=1, **cache).logits[:, -1]

    def prefill_step(self, tokens: Tensor) -> Step:
        return lambda: self.logits(tokens).argmax(-1).tolist()

    def decode_step(self, prompt: Tensor, steps: int) -> Step:
        from transformers import StaticCache

        cache = StaticCache(config=self.model.config, max_cache_len=prompt.shape[1] + steps)
        token = self.logits(prompt, past_key_values=cache).argmax(-1, keepdim=True)
        position = torch.full_like(token, prompt.shape[1])
        compiled = torch.compile(self.logits, mode="reduce-overhead", dynamic=False)

        def step() -> object:
            token.copy_(
                compiled(token, past_key_values=cache, position_ids=position).argmax(-1, keepdim=True)
            )
            position.add_(1)
            return token.tolist()

        return step
