"""What the tracer leaves out or spells otherwise, so that equal computations give equal graphs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .graph import Ref, Result

aten = torch.ops.aten
#: These only reshape, if their result has as many elements as their operand and the same dtype.
_RESHAPES = {
    *(aten.view, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.alias, aten.detach, aten.clone, aten._to_copy, aten.repeat, aten.slice, aten.select),
}
_MOST_RANKED = 1024
_NEUTRAL = {aten.mul: 1, aten.div: 1, aten.add: 0, aten.sub: 0}


def keeps_order(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Result) -> Ref | None:
    """Returns the operand whose elements are the result's, in the same row-major order, if there is one."""
    packet, x = func.overloadpacket, args[0] if args else None
    if packet is aten.cat:
        x = max(args[0], key=lambda ref: ref.numel)
    if not isinstance(x, Ref) or (x.numel, x.dtype) != (math.prod(result.shape), result.dtype):
        return None
    if packet in (aten.permute, aten.transpose, aten.t):
        moved = [axis for axis in permutation(func, args) if x.shape[axis] != 1]
        return x if moved == sorted(moved) else None
    neutral = packet in _NEUTRAL and not kwargs and len(args) == 2 and args[1] == _NEUTRAL[packet]
    return x if neutral or packet in _RESHAPES or packet is aten.cat else None


def permutation(func: Any, args: Sequence[Any]) -> list[int]:
    """Returns the operand's axes in the order that a `permute`, `transpose` or `t` gives them."""
    axes = list(range(len(args[0].shape)))
    if func is aten.permute.default:
        return [axes[axis] for axis in args[1]]
    if axes:
        first, second = args[1:] or (0, -1)
        axes[first], axes[second] = axes[second], axes[first]
    return axes


def _split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    ends = (
        range(sizes, x.shape[dim] + sizes, sizes) if isinstance(sizes, int) else itertools.accumulate(sizes)
    )
    return [aten.slice(x, dim, start, end) for start, end in itertools.pairwise([0, *ends])]


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes in f32 throughout, as IREE would take the variance in f64."""
    axes = list(range(-len(shape), 0))
    mean = x.float().mean(axes, keepdim=True)
    centered = x.float() - mean
    factor = torch.rsqrt((centered * centered).mean(axes, keepdim=True) + eps)
    out = centered * factor if weight is None else centered * factor * weight.float()
    return (out if bias is None else out + bias.float()).to(x.dtype), mean, factor


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Ranks a router's few scores by comparing all pairs, which fuses. IREE would sort them in one thread."""
    if x.shape[dim] > _MOST_RANKED or not x.is_floating_point():
        return NotImplemented
    x, places = x.transpose(dim, -1), torch.arange(x.shape[dim], dtype=torch.int32)
    keys = torch.where(x != x, torch.inf, x) * (1 if largest else -1)
    own, others = keys[..., None], keys[..., None, :]
    # With the rows in it, the order of the places is computed and is not a large constant.
    places = places + torch.zeros_like(x, dtype=torch.int32)
    ranks = torch.where(
        (others > own) | ((others == own) & (places[..., None, :] < places[..., None])), 1.0, 0.0
    ).sum(-1)
    taken = ranks[..., None, :] == torch.arange(k, dtype=torch.float32)[:, None]
    values, indices = (
        torch.where(taken, each, 0).sum(-1) for each in (x[..., None, :], places[..., None, :].float())
    )
    return values.transpose(dim, -1), indices.long().transpose(dim, -1)


def _scatter_value(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    x, index = x.transpose(dim, -1), index.transpose(dim, -1)
    if x.shape[-1] > _MOST_RANKED or x.shape[:-1] != index.shape[:-1]:
        return NotImplemented
    hits = torch.where(index[..., None, :] == torch.arange(x.shape[-1])[:, None], 1.0, 0.0).sum(-1)
    return x.masked_fill(hits > 0, value).transpose(dim, -1)


#: One that returns NotImplemented leaves the op as it is.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: lambda x, dim=0: [x.select(dim, i) for i in range(x.shape[dim])],
    aten.topk.default: _topk,
    aten.scatter.value: _scatter_value,
    aten.native_layer_norm.default: _layer_norm,
    aten.addmm.default: lambda bias, x, y, beta=1, alpha=1: x.mm(y) * alpha + bias * beta,
    aten.copy.default: lambda x, new, non_blocking=False: new.to(x.dtype).expand(x.shape).clone(),
    aten.zero_.default: lambda x: x.fill_(0),
}
