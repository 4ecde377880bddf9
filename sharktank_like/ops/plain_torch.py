"""A run of plain torch calls as one op. It has no kernel, so IREE compiles its reference."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..tensors import DTYPES, Dim, TensorType, bind_dims
from .base import Op

CONSTANT = "constant"


@dataclass(frozen=True)
class Port:
    """The type of an operand, in a form that JSON can hold."""

    shape: tuple[int | Dim, ...]
    dtype: str


@dataclass(frozen=True)
class PlainTorch(Op, name="plain_torch"):
    """`code` is JSON: the torch dtypes that the `inputs` are computed in, the `calls`, and the `outputs`.

    A call is `[name, args, kwargs]`, and names an ATen op. Values are numbered: the inputs, and then each
    call's results. Among the arguments, `{"value": n, "shape": [...]}` is a value after a reshape, and
    `{"size": [k, "d0", ...]}` is a product of sizes that are known at run time.
    """

    takes: tuple[Port, ...]
    gives: tuple[Port, ...]
    code: str
    is_free_torch: ClassVar[bool] = True

    def inputs(self) -> dict[str, TensorType]:
        return {f"x{i}": TensorType(port.shape, port.dtype) for i, port in enumerate(self.takes)}

    def outputs(self) -> dict[str, TensorType]:
        return {f"y{i}": TensorType(port.shape, port.dtype) for i, port in enumerate(self.gives)}

    def in_words(self) -> str:
        names = {name.partition(".")[0] for name, *_ in _parsed(self.code)["calls"]} - {CONSTANT}
        return f"the plain torch that calls {', '.join(sorted(names))}"

    def reference(self, **operands: Tensor) -> Any:
        code, given = _parsed(self.code), [operands[name] for name in self.inputs()]
        dims = bind_dims(self.inputs(), {name: tensor.shape for name, tensor in operands.items()})
        values = _Values(given, [_dtype(name) for name in code["inputs"]], dims)
        for name, args, kwargs in code["calls"]:
            values.call(name, args, kwargs)
        results = [
            _cast(values.read(number, type_.sizes(dims)), DTYPES[type_.dtype])
            for number, type_ in zip(code["outputs"], self.outputs().values(), strict=True)
        ]
        return results[0] if len(results) == 1 else tuple(results)


class _Values:
    def __init__(
        self, given: Sequence[Tensor], dtypes: Sequence[torch.dtype], dims: Mapping[str, Any]
    ) -> None:
        self.values, self.dtypes, self.dims = list(given), list(dtypes), dims

    def read(self, number: int, shape: Sequence[Any], cast: bool = True) -> Tensor:
        value = self.values[number].reshape(shape)
        return _cast(value, self.dtypes[number]) if cast else value

    def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        named = {key: self._decoded(each) for key, each in kwargs.items()}
        if name == CONSTANT:
            results = torch.tensor(args, **named)
        elif name == "embedding.default":
            # Converting the table first would convert all of it. A padding row must not read outside it.
            table = self.read(args[0]["value"], self._decoded(args[0]["shape"]), cast=False)
            indices = self._decoded(args[1]).clamp(0, table.shape[0] - 1)
            results = _cast(torch.embedding(table, indices), self.dtypes[args[0]["value"]])
        else:
            results = _aten(name)(*self._decoded(args), **named)
        for result in [results] if isinstance(results, Tensor) else results:
            self.values.append(result)
            self.dtypes.append(result.dtype)

    def _decoded(self, item: Any) -> Any:
        match item:
            case list():
                return [self._decoded(each) for each in item]
            case {"value": number, "shape": shape}:
                return self.read(number, self._decoded(shape))
            case {"size": [factor, *names]}:
                return math.prod((self.dims[name] for name in names), start=factor)
            case {"dtype": name}:
                return _dtype(name)
            case {"device": _}:
                return self.values[0].device
        return item


@functools.cache
def _parsed(code: str) -> dict[str, Any]:
    return json.loads(code)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    return x != 0 if dtype == torch.bool else x.to(dtype)


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"{name} is not a dtype")
    return dtype


@functools.cache
def _aten(name: str) -> Any:
    """The code may come from a parameter file, so it can only compute."""
    packet, overload = name.split(".")
    op = getattr(getattr(torch.ops.aten, packet), overload)
    schema = op._schema
    if schema.is_mutable or not schema.returns or any(each.name == "filename" for each in schema.arguments):
        raise ValueError(f"aten.{name} has side effects")
    return op
