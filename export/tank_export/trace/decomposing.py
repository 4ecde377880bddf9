"""The table that takes torch's ops down to those that IREE lowers. Our repairs come before torch's rules."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from iree.turbine.aot import current_aot_decompositions
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .repairs import REPAIRS, Repair

aten = torch.ops.aten
#: IREE rounds each step and constant of a 16-bit formula, reads uint8 as signed, and wraps sums of bools.
_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32),
}
#: These pointwise ops compute nothing, or are right as they are.
_PLAIN = {aten.clone, aten.where, aten.masked_fill, aten.bitwise_not, aten.logical_not}
_ON_BOOLS = {aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.logical_and, aten.logical_or}
_UNTAGGED = {aten.floor_divide, aten.__lshift__, aten.__rshift__}
#: These ops are not pointwise, but compare or add values of their first operand's type.
_WIDENED = {
    *(aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin, aten.sort, aten.topk),
    *(aten.sum, aten.prod, aten.mean, aten.var, aten.var_mean, aten.cumsum, aten.cumprod, aten.logcumsumexp),
    *(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, aten.avg_pool2d, aten.avg_pool3d),
    *(aten.scatter_add, aten.scatter_reduce, aten.index_add, aten.linalg_vector_norm),
    *(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d, aten._softmax, aten._log_softmax),
}


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = dict(torch.export.default_decompositions().materialize()) | current_aot_decompositions()
    for op, repair in [*REPAIRS, *_widenings()]:
        table[op] = _before(table.get(op), op, repair)
    return table


def _before(earlier: Callable[..., Any] | None, op: Any, repair: Repair) -> Callable[..., Any]:
    """Puts `repair` before the `earlier` rule, which still applies if it calls `op` or returns None."""
    inside = False

    def decompose(*args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        if not inside:
            inside = True
            try:
                if (result := repair(op, *args, **kwargs)) is not None:
                    return result
            finally:
                inside = False
        return earlier(*args, **kwargs) if earlier else NotImplemented

    return decompose


@functools.cache
def _widenings() -> list[tuple[Any, Repair]]:
    packets = {op.overloadpacket for op in torch._decomp.decomposition_table if hasattr(op, "overloadpacket")}
    packets |= {op.overloadpacket for op, _ in REPAIRS}
    return [
        (op, _widened if packet in _WIDENED else _promoted)
        for packet in (packets | _WIDENED) - _PLAIN
        for op in (getattr(packet, name) for name in packet.overloads())
        if packet in _WIDENED or torch.Tag.pointwise in op.tags or packet in _UNTAGGED
        if torch._C._dispatch_has_kernel(op.name()) and not (op._schema.is_mutable or op._can_decompose())
    ]


def _untraced(op: Any, args: Any, kwargs: Any) -> Any:
    """Calls `op` only to learn the types of its results, and keeps the call out of the graph."""
    with torch.fx.experimental.proxy_tensor.disable_proxy_modes_tracing():
        return op(*args, **kwargs)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    return x != 0 if dtype == torch.bool else x.to(dtype)


def _promoted(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a pointwise op on operands of one type, of 32 bits or more."""
    types = {x.dtype for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
    if types == {torch.float32} or (types == {torch.bool} and op.overloadpacket in _ON_BOOLS):
        return None
    if not torch.is_tensor(like := _untraced(op, args, kwargs)):
        return None
    common = like.dtype
    if common == torch.bool and "logical" in op.__name__:
        return op(*(cast(x, common) for x in args))
    if common == torch.bool:
        common = torch.result_type(*args) if len(args) == 2 else args[0].dtype

    def promote(x: Any) -> Any:
        if torch.is_tensor(x):
            # A 16-bit op takes a scalar in full.
            return cast(cast(x, common) if x.ndim or not like.is_floating_point() else x, wide)
        if like.dtype == torch.bool and common.is_floating_point and isinstance(x, int | float):
            with torch.utils._python_dispatch._disable_current_modes():
                return torch.tensor(x, dtype=common).item()
        return int(x) if isinstance(x, bool) and not wide.is_floating_point else x

    wide = _WIDER.get(common, common)
    args, kwargs = tree_map(promote, (args, kwargs))
    return cast(op(*args, **kwargs), like.dtype)


def _widened(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs a reduction or a sort in 32 bits or more."""
    if x.dtype not in _WIDER and x.dtype != torch.int32 and not kwargs.get("dtype"):
        return None
    like, narrow = _untraced(op, (x, *args), kwargs), x.dtype
    if op.overloadpacket is aten.sum and _is_sum_in_32_bits(x.dtype, like.dtype):
        x, kwargs = cast(x, torch.int32), kwargs | {"dtype": torch.int32}
    elif any(argument.name == "dtype" for argument in op._schema.arguments):
        x, kwargs = cast(x, like.dtype), {name: value for name, value in kwargs.items() if name != "dtype"}
    x = cast(x, _WIDER.get(x.dtype, x.dtype))
    args = tree_map_only(Tensor, lambda other: cast(other, x.dtype) if other.dtype == narrow else other, args)
    results = op(x, *args, **kwargs)
    if torch.is_tensor(like):
        return cast(results, like.dtype)
    return tuple(cast(result, each.dtype) for result, each in zip(results, like, strict=True))


def _is_sum_in_32_bits(operand: torch.dtype, result: torch.dtype) -> bool:
    """For a GPU, IREE cannot add up a dynamic number of 64-bit integers. A count of bools needs no more."""
    return result == torch.int32 or (operand, result) == (torch.bool, torch.int64)
