"""Traces casts to and from fp8 as integer arithmetic, since IREE has no such casts for CUDA.

This is the `fn` format: a sign, four bits of exponent and three of mantissa. Only AMD's chips use `fnuz`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

FP8 = torch.float8_e4m3fn
#: Every value is a whole multiple of this.
_SMALLEST = 2.0**-9
_SIGN, _NAN = 128, 127


def widen(x: Tensor) -> Tensor:
    byte = x.view(torch.int8).int()
    code = torch.where(byte < 0, byte + _SIGN, byte)
    shift = (code // 8 - 1).clamp(min=0)
    size = torch.bitwise_left_shift(code - 8 * shift, shift).float() * _SMALLEST
    return torch.where(code == _NAN, torch.nan, torch.where(byte < 0, -size, size))


def narrow(x: Tensor) -> Tensor:
    """Rounds to nearest even. `x` must be within the format's range, or NaN."""
    size = x.float().abs() / _SMALLEST
    code = torch.zeros_like(size)
    # This halves the size until it is below 16, and each halving is one more in the exponent.
    for shift in (8, 4, 2, 1):
        is_large = size >= 2.0 ** (3 + shift)
        size, code = (
            torch.where(is_large, size / 2**shift, size),
            torch.where(is_large, code + 8 * shift, code),
        )
    code = torch.where(x.isnan(), float(_NAN), code + size.round())
    return torch.where(x < 0.0, code - _SIGN, code).to(torch.int8).view(FP8)


def in_software(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` with `widen` and `narrow` in place of its casts."""

    def call(*args: Any) -> Any:
        with _Casts():
            return function(*args)

    return call


class _Casts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.float and args[0].dtype == FP8:
            return widen(args[0])
        if (
            func is Tensor.to
            and len(args) == 2
            and isinstance(args[1], torch.dtype)
            and args[0].dtype != args[1]
        ):
            if args[0].dtype == FP8:
                return widen(args[0]).to(args[1])
            if args[1] == FP8:
                return narrow(args[0])
        return func(*args, **kwargs or {})
