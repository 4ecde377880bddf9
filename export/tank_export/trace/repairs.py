"""Ops that IREE computes differently from torch, written with ops that it gets right, or else refused.

`benchmarks/modules/sweep.py` finds them. Pointwise ops arrive with operands of one type, of 32 bits or more.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, cast

import sympy
import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.node import map_aggregate

aten = torch.ops.aten
#: A repair takes the op and its arguments. It may call the op itself, or give None to leave it as it is.
Repair = Callable[..., Any]
REPAIRS: list[tuple[Any, Repair]] = []


def repair_graph(graph: Graph) -> None:
    """Makes the repairs that have to wait until the ops are decomposed."""
    for node in (node for node in graph.nodes if getattr(node.target, "namespace", None) == "aten"):
        # IREE would round scalars to f32 towards zero, and then `x == 0.1` is never true.
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _in_f32)
        if node.target is aten.empty_strided.default:
            # IREE's tensors have no strides, and a call would fail on any but the default ones.
            node.target, node.args = aten.empty.memory_format, node.args[:1]


def _in_f32(value: Any) -> Any:
    return torch.tensor(value, dtype=torch.float32).item() if isinstance(value, float) else value


def _repairs(*ops: Any) -> Callable[[Repair], Repair]:
    def register(repair: Repair) -> Repair:
        REPAIRS.extend((op, repair) for op in ops)
        return repair

    return register


@functools.cache
def _turns_per(exponent: int) -> tuple[int, float]:
    """Returns the fraction of a turn in `2**exponent` radians: 64 bits as an int64, and the rest."""
    whole, rest = divmod(Fraction(str((2 ** (63 + exponent) / sympy.pi).evalf(60))), 1)
    return (whole + 2**63) % 2**64 - 2**63, float(rest)


def _quarter_turns(x: Tensor) -> tuple[Tensor, Tensor]:
    """Splits `x` into quarter turns and an angle within pi/4. An int64 product drops whole turns exactly."""
    size = x.abs()
    whole, (bits, rest) = x * 2.0**24, cast(Any, _turns_per(-24))
    for exponent in (14, 52, 90):
        large, turns = size >= 2.0 ** (24 + exponent), _turns_per(exponent)
        whole = torch.where(large, x * 2.0**-exponent, whole)
        bits, rest = torch.where(large, turns[0], bits), torch.where(large, turns[1], rest)
    whole = torch.where(ordinary := (size > 0.75) & (size < math.inf), whole, 0.0)
    fraction = whole.long() * bits + (whole * rest).long()
    quarters = aten.bitwise_right_shift.Tensor(fraction + 2**61, torch.full((), 62))
    angle = (fraction - quarters * 2**62).float() * (math.tau / 2**64)
    return quarters, torch.where(ordinary, angle, x + x * 0)


@_repairs(aten.sin.default, aten.cos.default, aten.tan.default)
def _periodic(op: Any, x: Tensor) -> Tensor | None:
    """IREE subtracts whole turns in f32, which is 1e-4 off at 2,000. These are Taylor's series."""
    if x.dtype != torch.float32:
        return None
    quarters, angle = _quarter_turns(x)
    square = angle * angle
    sine = angle * (1 + square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square / 362880))))
    cosine = 1 + square * (-1 / 2 + square * (1 / 24 + square * (-1 / 720 + square / 40320)))
    if op is aten.tan.default:
        return torch.where(quarters & 1 != 0, -cosine / sine, sine / cosine)
    quarters = quarters + 1 if op is aten.cos.default else quarters
    result = torch.where(quarters & 1 != 0, cosine, sine)
    return torch.where(quarters & 2 != 0, -result, result)


@_repairs(aten.neg.default)
def _negative(op: Any, x: Tensor) -> Tensor | None:
    """IREE negates integers in f32."""
    return None if x.is_floating_point() else x * -1


def _signed(size: Tensor, like: Tensor) -> Tensor:
    return torch.where(like < 0, -size, size)


@_repairs(aten.asinh.default)
def _asinh(op: Any, x: Tensor) -> Tensor:
    """IREE's formula cancels below zero, and overflows."""
    size = x.abs()
    moderate = torch.log1p(size + size * size / (1 + (1 + size * size).sqrt()))
    return _signed(torch.where(size < 1e9, moderate, size.log() + math.log(2)), x)


@_repairs(aten.acosh.default)
def _acosh(op: Any, x: Tensor) -> Tensor:
    moderate = torch.log1p(x - 1 + ((x - 1) * (x + 1)).sqrt())
    return torch.where(x < 1, torch.nan, torch.where(x < 1e9, moderate, x.log() + math.log(2)))


@_repairs(aten.log10.default)
def _log10(op: Any, x: Tensor) -> Tensor:
    return x.log() / math.log(10)


@_repairs(aten.atan2.default)
def _atan2(op: Any, y: Tensor, x: Tensor) -> Tensor:
    """IREE's is NaN at the origin, and takes no notice of a zero's sign."""
    on_axis = _signed(torch.where((x < 0) | (1 / x < 0), math.pi, 0.0), 1 / y)
    return torch.where((y == 0) & ~x.isnan(), on_axis, op(y, x))


@_repairs(aten._to_copy.default)
def _convert(op: Any, x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor | None:
    """In torch, a float that is too large for a small integer wraps."""
    small = dtype in (torch.uint8, torch.int8, torch.int16)
    return op(op(x, dtype=torch.int32), dtype=dtype) if small and x.is_floating_point() else None


def _tensors(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.result_type(a, b)
    a, b = (x.to(dtype) if torch.is_tensor(x) else torch.full((), x, dtype=dtype) for x in (a, b))
    return a, b


@_repairs(aten.bitwise_or.Scalar, aten.bitwise_xor.Scalar)
def _with_scalar(op: Any, x: Tensor, scalar: int) -> Tensor:
    return op.overloadpacket.Tensor(*_tensors(x, scalar))


@_repairs(aten.eq.Scalar, aten.ne.Scalar, aten.lt.Scalar, aten.le.Scalar, aten.gt.Scalar, aten.ge.Scalar)
def _compare(op: Any, x: Tensor, scalar: Any) -> Tensor | None:
    """IREE compares a constant of floats with an integer by reading its bits as integers."""
    return op(x, float(scalar)) if x.is_floating_point() and isinstance(scalar, int) else None


def _truncated(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the quotient rounded towards zero, and the remainder."""
    if a.is_floating_point():
        rest = _signed(aten.remainder.Tensor(a.abs(), b.abs()), a)
        return ((a - rest) / b).round(), rest
    # Both would end the process on x86. torch raises for a divisor of 0; here the quotient is the dividend.
    quotient = aten.div.Tensor_mode(a, torch.where((b == 0) | (b == -1), 1, b), rounding_mode="trunc")
    quotient = torch.where(b == -1, -quotient, quotient)
    return quotient, a - quotient * b


def _floored(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    quotient, rest = _truncated(a, b)
    above = (rest != 0) & ((rest < 0) ^ (b < 0))
    return torch.where(above, quotient - 1, quotient), torch.where(above, rest + b, rest)


@_repairs(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide.default)
def _divide(op: Any, a: Any, b: Any, rounding_mode: str | None = "floor") -> Tensor | None:
    """IREE floors the quotient of integers in f32."""
    a, b = _tensors(a, b)
    if not rounding_mode or (a.is_floating_point() and rounding_mode == "trunc"):
        return (a / b).trunc() if rounding_mode else a / b
    quotient = (_floored if rounding_mode == "floor" else _truncated)(a, b)[0]
    return torch.where(b == 0, a / b, quotient) if a.is_floating_point() else quotient


@_repairs(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(op: Any, a: Any, b: Any) -> Tensor:
    return _truncated(*_tensors(a, b))[1]


@_repairs(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(op: Any, a: Any, b: Any) -> Tensor:
    a, b = _tensors(a, b)
    return aten.remainder.Tensor(a, b) if a.is_floating_point() else _floored(a, b)[1]


@_repairs(aten.bitwise_left_shift.Tensor, aten.bitwise_left_shift.Tensor_Scalar)
@_repairs(aten.__lshift__.Tensor, aten.__lshift__.Scalar)
def _shift_left(op: Any, x: Any, by: Any) -> Tensor:
    """In IREE, a shift by the type's width or more is undefined."""
    x, by = _tensors(x, by)
    inside = (by >= 0) & (by < torch.iinfo(x.dtype).bits)
    return torch.where(inside, aten.bitwise_left_shift.Tensor(x, torch.where(inside, by, 0)), 0)


@_repairs(aten.bitwise_right_shift.Tensor, aten.bitwise_right_shift.Tensor_Scalar)
@_repairs(aten.__rshift__.Tensor, aten.__rshift__.Scalar)
def _shift_right(op: Any, x: Any, by: Any) -> Tensor:
    x, by = _tensors(x, by)
    most = torch.iinfo(x.dtype).bits - 1
    return aten.bitwise_right_shift.Tensor(x, torch.where((by >= 0) & (by < most), by, most))


def _float_power(base: Tensor, exponent: Tensor) -> Tensor:
    """IREE takes the logarithm of the base, whatever its sign."""
    size, whole = base.abs(), exponent.floor() == exponent
    result = torch.where((size == 1) | (exponent == 0), 1.0, (exponent * size.log()).exp())
    odd = whole & ((exponent / 2).floor() * 2 != exponent)
    result = torch.where(odd & ((base < 0) | (1 / base < 0)), -result, result)
    return torch.where((base < 0) & (size < math.inf) & ~whole, math.nan, result)


@_repairs(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def _power(op: Any, base: Any, exponent: Any) -> Tensor | None:
    """IREE raises integers in f32."""
    if (dtype := torch.result_type(base, exponent)).is_floating_point:
        usual = isinstance(exponent, int | float) and exponent in (-1, -0.5, 0.5, 1, 2, 3)
        return None if usual else _float_power(*_tensors(base, exponent))
    if isinstance(exponent, int):
        result = torch.ones_like(base)
        for digit in f"{exponent:b}":
            result = result * result * base if digit == "1" else result * result
        return result
    base, exponent = _tensors(base, exponent)
    result, square = torch.ones_like(base), base
    for bit in range(torch.iinfo(dtype).bits - 1):
        result, square = torch.where(exponent & (1 << bit) != 0, result * square, result), square * square
    return torch.where((exponent < 0) & (base != 1) & (base != -1), 0, result)


@_repairs(aten.arange.start_step, aten.arange.start, aten.arange.default)
def _arange(op: Any, *args: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor | None:
    """IREE counts and steps in the result's type."""
    start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    fractions = any(isinstance(x, float) for x in args)
    if not fractions and dtype in (None, torch.int64):
        return None
    dtype = dtype or torch.get_default_dtype()
    if not fractions:
        return op(*args, dtype=torch.int64).to(dtype)
    if not all(isinstance(x, int | float) for x in args):
        return None
    if not dtype.is_floating_point:
        whole = (int(start), int(end), int(step)) if dtype == torch.int64 else (start, end, step)
        return (torch.arange(math.ceil((whole[1] - whole[0]) / whole[2])) * int(step) + int(start)).to(dtype)
    return (torch.arange(math.ceil((end - start) / step)) * float(step) + start).to(dtype)


@_repairs(aten.logcumsumexp.default)
def _logcumsumexp(op: Any, x: Tensor, dim: int) -> Tensor:
    """IREE's overflows from 89 on."""
    if not x.ndim:
        return x.clone()
    x = x.movedim(dim, -1)
    if not isinstance(length := x.shape[-1], int):
        places = torch.arange(length)
        return (
            torch.where(places <= places[:, None], x[..., None, :], -torch.inf).logsumexp(-1).movedim(-1, dim)
        )
    for shift in (1 << bit for bit in range((length - 1).bit_length())):
        x = torch.logaddexp(x, torch.nn.functional.pad(x[..., :-shift], (shift, 0), value=-torch.inf))
    return x.movedim(-1, dim)


@_repairs(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_average(op: Any, x: Tensor, sizes: Sequence[int]) -> Tensor | None:
    """torch's decomposition holds for one input size."""
    if len(sizes) == 2 and all(isinstance(size, int) for size in x.shape[-2:]):
        return None
    for axis, count in enumerate(sizes, -len(sizes)):
        length = x.shape[axis]
        places, window = torch.arange(length), torch.arange(count)[:, None]
        inside = ((places + 1) * count > window * length) & (places * count < (window + 1) * length)
        x = (torch.where(inside, x.movedim(axis, -1)[..., None, :], 0).sum(-1) / inside.sum(-1)).movedim(
            -1, axis
        )
    return x


@_repairs(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(op: Any, x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    """IREE writes before the tensor's start at a negative index, and wraps sums of bools."""
    wrapped, axis = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        plain = index is None or is_mask
        wrapped.append(index if plain else torch.where(index < 0, index + x.shape[axis], index))
        axis += index.ndim if is_mask else 1
    if accumulate and x.dtype == torch.bool:
        return op(x.int(), wrapped, values.int(), True) != 0
    return op(x, wrapped, values, accumulate)
