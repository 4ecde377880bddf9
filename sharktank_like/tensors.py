"""Element types by name, tensor types whose sizes may be symbolic, and tensors that load on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

DTYPES: dict[str, torch.dtype] = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "fp8_fn": torch.float8_e4m3fn,
    "fp8_fnuz": torch.float8_e4m3fnuz,
    "u8": torch.uint8,
    "i32": torch.int32,
    "i64": torch.int64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
UNQUANTIZED = ("f32", "bf16", "f16")
FP8 = ("fp8_fn", "fp8_fnuz")


@dataclass(frozen=True)
class Dim:
    """A size known only at run time: `times` the value of `name`."""

    name: str
    times: int = 1


@dataclass(frozen=True)
class TensorType:
    shape: tuple[Any, ...]
    dtype: str

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorType:
        return TensorType(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype])

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def sizes(self, dims: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns the shape with each `Dim` replaced by its value."""
        return tuple(dims[size.name] * size.times if isinstance(size, Dim) else size for size in self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(s.name if isinstance(s, Dim) else str(s) for s in self.shape)}]"


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose type is known at once, and whose values are read or computed on each `load()`."""

    type: TensorType
    load: Callable[[], torch.Tensor]

    def map(self, function: Callable[[torch.Tensor], torch.Tensor], dtype: str | None = None) -> LazyTensor:
        """Returns the tensor after `function`, which must keep its shape."""
        kind = TensorType(self.type.shape, dtype or self.type.dtype)
        return LazyTensor(kind, lambda: function(self.load()))

    def shuffled(self, shuffle: Callable[[torch.Tensor], torch.Tensor]) -> LazyTensor:
        """Returns the tensor with its rows reordered. Unlike `map`, this also suits a packed matrix."""
        return self.map(shuffle)

    def reshaped(self, *shape: int) -> LazyTensor:
        return LazyTensor(TensorType(shape, self.type.dtype), lambda: self.load().reshape(shape))

    def rows(self, start: int, count: int) -> LazyTensor:
        kind = TensorType((count, *self.type.shape[1:]), self.type.dtype)
        return LazyTensor(kind, lambda: self.load()[start : start + count])


def bind_dims(types: Mapping[str, TensorType], shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the value of each `Dim` in `types`, from the first shape that has it."""
    dims: dict[str, Any] = {}
    for name, declared in types.items():
        for size, actual in zip(declared.shape, shapes[name], strict=True):
            if isinstance(size, Dim) and size.times == 1:
                dims.setdefault(size.name, actual)
    return dims
