"""Cases of `ops.DenseAttention`, with torch's own attention as the judge."""

import torch
import torch.nn.functional as F

from sharktank_like.ops import DenseAttention
from sharktank_like.tensors import DTYPES

OPS = {
    "plain": DenseAttention(3, 3, 32, 32, "f16", 0.2),
    "causal-gqa": DenseAttention(4, 2, 20, 12, "f32", 0.3, causal=True),
    "widest": DenseAttention(1, 1, 256, 256, "f16", 0.0625),
    "padding-mask": DenseAttention(2, 1, 16, 16, "f16", 0.25, mask="f16", mask_axes=(True, False, False)),
    "full-mask": DenseAttention(2, 2, 8, 8, "f32", -0.5, mask="f32", mask_axes=(True, True, True)),
}
#: Batch, queries and keys. With the last, a GPU splits the keys.
SIZES = [(1, 1, 1), (2, 70, 45), (2, 5, 530)]


def operands_for(op, batch, queries, keys):
    torch.manual_seed(0)
    dims = {"batch": batch, "queries": queries, "keys": keys}
    operands = {name: torch.randn(t.sizes(dims)).to(DTYPES[t.dtype]) for name, t in op.inputs().items()}
    if op.mask:
        mask = operands["mask"]
        mask[torch.rand(mask.shape) < 0.3] = -torch.inf
        mask[-1, 0, 0] = -torch.inf
        if op.mask == "f32":
            mask[0, -1, -1] = torch.finfo(torch.float32).min
    return operands


def assert_matches(op, operands, out):
    q, k, v = (operands[name].float().transpose(1, 2) for name in ("query", "key", "value"))
    mask = operands["mask"].float() if op.mask else None
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        # Torch takes the root of the scale, so its sign goes into the queries.
        signed = q if op.scale > 0 else -q
        wanted = F.scaled_dot_product_attention(
            signed, k, v, mask, is_causal=op.causal, scale=abs(op.scale), enable_gqa=True
        )
    tolerance = 2e-5 if op.dtype == "f32" else 2e-3
    torch.testing.assert_close(out.cpu().float(), wanted.transpose(1, 2), atol=tolerance, rtol=tolerance)
