"""An fp16 attention block of a video segmentation model: `python examples/attention_block.py BUNDLE`."""

import math
import sys

import torch
import torch.nn.functional as F
from torch import nn


class AttentionBlock(nn.Module):
    """Self-attention over a square image's tokens, and then one wide head over an identity embedding."""

    def __init__(self, width=256, heads=8):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.projection = (nn.Linear(width, width) for _ in range(4))
        self.query_value = nn.Linear(width, 2 * width)
        self.identity = nn.Linear(width, 1 + width)
        self.long_term = nn.Linear(width, width)

    def forward(self, x, position, identity):
        """Each is `[tokens, batch, width]`."""
        normed = self.norm1(x)
        placed = normed + position
        x = x + self.projection(attend(self.query(placed), self.key(placed), self.value(normed), self.heads))
        normed = self.norm2(x)
        query, value = self.query_value(normed).chunk(2, dim=-1)
        gate, shift = self.identity(identity).split([1, x.shape[-1]], dim=-1)
        key, marked = query * (1 + gate.tanh()), value + shift
        out = self.long_term(attend(query, key, marked, heads=1))
        return as_image(query), as_image(key), as_image(marked), x, normed, out, query, value, key, marked


def attend(query, key, value, heads):
    q, k, v = (x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for x in (query, key, value))
    return F.scaled_dot_product_attention(q, k, v).permute(2, 0, 1, 3).flatten(2)


def as_image(x):
    side = math.isqrt(x.shape[0])
    return x.unflatten(0, (side, side)).permute(2, 3, 0, 1).contiguous()


def example(side=68, width=256, heads=8):
    """The module and its arguments. The default has 4,624 tokens."""
    torch.manual_seed(0)
    module = AttentionBlock(width, heads).eval()
    with torch.no_grad():
        # With the default initialization, attention is nearly uniform.
        for layer in (module.query, module.key, module.query_value):
            layer.weight *= 2
    return module.half(), tuple(torch.randn(side * side, 1, width).half() for _ in range(3))


if __name__ == "__main__":
    import tank_export
    import tank_runtime

    module, args = example()
    compiled = tank_runtime.load_module(tank_export.build_module(module, args, sys.argv[1]))
    results = compiled(*(x.numpy() for x in args))
    with torch.no_grad():
        wanted = module.float()(*(x.float() for x in args))
    print("largest difference:", max(abs(a - b.numpy()).max() for a, b in zip(results, wanted, strict=True)))
