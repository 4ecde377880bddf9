"""A Llama layer with rank-8 LoRA, for any batch and length: `python examples/lora_layer.py BUNDLE`."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

MAX_TOKENS = 2048
DYNAMIC_SHAPES = {"x": {0: Dim("batch", max=64), 1: Dim("tokens", max=MAX_TOKENS)}}


class LoraLinear(nn.Module):
    def __init__(self, inputs, outputs, rank=8, alpha=16):
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False)
        self.lora_a, self.lora_b = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        self.scale = alpha / rank

    def forward(self, x):
        return self.base(x) + self.scale * self.lora_b(self.lora_a(x))


class LoraLayer(nn.Module):
    def __init__(self, width=512, heads=8, kv_heads=2, inner=1792):
        super().__init__()
        self.head_dim = width // heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.query, self.output = LoraLinear(width, width), LoraLinear(width, width)
        self.key = nn.Linear(width, kv_heads * self.head_dim, bias=False)
        self.value = LoraLinear(width, kv_heads * self.head_dim)
        self.gate, self.up, self.down = (
            LoraLinear(width, inner),
            LoraLinear(width, inner),
            LoraLinear(inner, width),
        )
        angles = torch.outer(torch.arange(MAX_TOKENS), 500000 ** -(torch.arange(0, 1, 2 / self.head_dim)))
        self.register_buffer("cos", angles.cos()[:, None], persistent=False)
        self.register_buffer("sin", angles.sin()[:, None], persistent=False)

    def forward(self, x):
        normed = self.attention_norm(x)
        q, k, v = (f(normed).unflatten(-1, (-1, self.head_dim)) for f in (self.query, self.key, self.value))
        q, k, v = (heads.transpose(1, 2) for heads in (self.rotate(q), self.rotate(k), v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))

    def rotate(self, x):
        (low, high), cos, sin = x.chunk(2, dim=-1), self.cos[: x.shape[1]], self.sin[: x.shape[1]]
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def example(width=512, heads=8, kv_heads=2, inner=1792):
    torch.manual_seed(0)
    return LoraLayer(width, heads, kv_heads, inner).eval(), (torch.randn(2, 16, width),)


if __name__ == "__main__":
    import tank_export
    import tank_runtime

    module, args = example()
    compiled = tank_runtime.load_module(tank_export.build_module(module, args, sys.argv[1], DYNAMIC_SHAPES))
    for batch, tokens in ((1, 1), (3, 100)):
        x = torch.randn(batch, tokens, 512)
        print(
            batch, tokens, "largest difference:", abs(compiled(x.numpy()) - module(x).detach().numpy()).max()
        )
