"""Stand-ins for torch's own ops, which the rewritten graph calls while it is traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from sharktank_like import ops
from sharktank_like.formats import WeightFormat
from sharktank_like.tensors import DTYPE_NAMES


def linear(x: Tensor, form: WeightFormat, outputs: int, **operands: Tensor) -> Tensor:
    """Stands for `F.linear`. `operands` are those of an `ops.Linear` with one matrix."""
    dtype, inputs = DTYPE_NAMES[x.dtype], int(x.shape[-1])
    bias = DTYPE_NAMES[operands["bias0"].dtype] if "bias0" in operands else None
    op = ops.Linear(inputs, (outputs,), form, dtype, dtype, bias=bias)
    return op(x=x.reshape(math.prod(x.shape[:-1]), inputs), **operands).view(*x.shape[:-1], outputs)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands for `F.scaled_dot_product_attention`, on operands of any rank."""
    tensors = [query, key, value] + ([] if attn_mask is None else [_additive(attn_mask, query.dtype)])
    rank = max(x.ndim for x in tensors)
    tensors = [x[(None,) * (rank - x.ndim)] if x.ndim < rank else x for x in tensors]
    # Kernels are specialized for their head counts. Where there is no fixed one, that axis is a batch.
    headless = not enable_gqa and (rank < 4 or not all(isinstance(x.shape[-3], int) for x in tensors))
    if headless:
        tensors = [x.unsqueeze(-3) for x in tensors]
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors))
    counts = [int(x.shape[-3]) for x in tensors]
    heads, kv_heads = max(counts), math.lcm(*counts[1:3])

    def flat(x: Tensor, *sizes: Any) -> Tensor:
        same = all(statically_known_true(a == b) for a, b in zip(x.shape, (*batch, *sizes), strict=True))
        return (x if same else x.expand(*batch, *sizes)).reshape(math.prod(batch), *sizes)

    def by_token(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] not in (1, count):
            x = x.repeat_interleave(count // x.shape[-3], dim=-3)
        return flat(x, count, *x.shape[-2:]).transpose(1, 2)

    q, k, v = by_token(tensors[0], heads), by_token(tensors[1], kv_heads), by_token(tensors[2], kv_heads)
    operands, masking = {"query": q, "key": k, "value": v}, {}
    if attn_mask is not None:
        mask = tensors[3]
        axes = [
            not statically_known_true(size == 1) for size in (math.prod(mask.shape[:-3]), *mask.shape[-3:-1])
        ]
        if not axes[0]:
            mask = mask.reshape(1, *mask.shape[-3:]).expand(-1, -1, -1, k.shape[1])
        operands["mask"] = flat(mask, *mask.shape[-3:-1], k.shape[1]) if axes[0] else mask
        masking = {"mask": DTYPE_NAMES[mask.dtype], "mask_axes": tuple(axes)}
    head_dim, value_dim = int(q.shape[3]), int(v.shape[3])
    scale = head_dim**-0.5 if scale is None else float(scale)
    op = ops.DenseAttention(
        heads,
        kv_heads,
        head_dim,
        value_dim,
        DTYPE_NAMES[q.dtype],
        scale,
        is_causal,
        **masking,  # type: ignore[arg-type]
    )
    out = op(**operands) if max(head_dim, value_dim) <= op.widest_head else op.reference(**operands)
    return out.transpose(1, 2).reshape(*batch, *([] if headless else [heads]), q.shape[1], value_dim)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, 0.0, -torch.inf).to(dtype) if mask.dtype == torch.bool else mask


def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """Computes in f32 throughout, as IREE would take the variance in f64."""
    axes, wide = list(range(-len(shape), 0)), x.float()
    centered = wide - wide.mean(axes, keepdim=True)
    out = centered * torch.rsqrt((centered * centered).mean(axes, keepdim=True) + eps)
    out = out if weight is None else out * weight.float()
    return (out if bias is None else out + bias.float()).to(x.dtype)


def in_f32(op: Callable[..., Tensor], dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    """Runs `op` on 16-bit floats as torch does: in f32, with one rounding. IREE would round each step."""
    wide = (arg.float() if torch.is_tensor(arg) and arg.dtype == dtype else arg for arg in args)
    return op(*wide, **kwargs).to(dtype)
