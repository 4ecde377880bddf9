"""Codes and scales that another tool wrote, checked as they are loaded. Kernels take them on trust."""

from __future__ import annotations

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from ..tensors import UNQUANTIZED, LazyTensor, TensorType

_SCALE_DTYPES = (*UNQUANTIZED, "F8_E8M0")


def checked_codes(codes: LazyTensor, what: str) -> LazyTensor:
    def check(values: Tensor) -> Tensor:
        signed, unsigned = values.view(torch.int8), values.view(torch.uint8)
        fnuz = codes.type.dtype == "fp8_fnuz"
        if signed.min() == -0x80 if fnuz else signed.max() == 0x7F or unsigned.max() == 0xFF:
            raise SourceError(f"{what} holds NaN, so the checkpoint is damaged.")
        return values

    return codes.map(check)


def checked_scale(scale: LazyTensor, shape: tuple[int, ...], what: str, divides: bool) -> LazyTensor:
    """Returns the scale in f32 and in `shape`. A scale that the model `divides` by cannot be zero."""
    if scale.type.dtype not in _SCALE_DTYPES:
        raise SourceError(f"{what} is {scale.type}, but a scale must be in {' or '.join(_SCALE_DTYPES)}.")

    def load() -> Tensor:
        values = scale.load().float().reshape(shape)
        if not (values.isfinite() & (values > 0 if divides else values >= 0)).all():
            raise SourceError(f"{what} is not positive and finite, so the checkpoint is damaged.")
        return values

    return LazyTensor(TensorType(shape, "f32"), load)
