"""What every op shares: a frozen configuration, typed operands, and a `torch.library` entry."""

from __future__ import annotations

import dataclasses
import functools
import json
import typing
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from ..tensors import DTYPES, TensorType, bind_dims

OPS: dict[str, type[Op]] = {}
_LIBRARY = torch.library.Library("tank", "DEF")


@dataclasses.dataclass(frozen=True)
class Op:
    """An op with its configuration. Call it with its operands as keywords.

    Exported programs hold `name`, `version` and the fields, and later releases must compile them: give a
    new field a default that keeps the old meaning, or raise `version` and keep the old class.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    #: Integer operands, which may differ between calls that share one compiled body.
    scalars: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, name: str, results: int = 1) -> None:
        cls.name = name
        OPS[name] = cls
        returns = ", ".join(["Tensor"] * results)
        _LIBRARY.define(f"{name}(Tensor[] operands, SymInt[] scalars, str config) -> ({returns})")
        _LIBRARY.impl(name, functools.partial(_run, name), "CompositeExplicitAutograd")
        torch.library.register_fake(f"tank::{name}", functools.partial(_infer, name), lib=_LIBRARY)

    def inputs(self) -> dict[str, TensorType]:
        raise NotImplementedError

    def outputs(self) -> dict[str, TensorType]:
        """An output that has an input's name is that input, updated in place."""
        raise NotImplementedError

    def reference(self, *args: Any, **operands: Any) -> Any:
        """The meaning of the op. It runs eagerly, and its trace is the op's portable body."""
        raise NotImplementedError

    def __call__(self, **operands: Any) -> Any:
        tensors = [operands[name] for name in self.inputs()]
        scalars = [operands[name] for name in self.scalars]
        if any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return getattr(torch.ops.tank, self.name)(tensors, scalars, self.to_json())
        return self.reference(**operands)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    @staticmethod
    @functools.cache
    def from_json(name: str, config: str) -> Op:
        return _rebuild(OPS[name], json.loads(config))


def _rebuild(hint: Any, value: Any) -> Any:
    """Undoes `asdict` and JSON for a value of type `hint`."""
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, dict):
        cls: Any = next(kind for kind in (hint, *typing.get_args(hint)) if dataclasses.is_dataclass(kind))
        hints = typing.get_type_hints(cls)
        return cls(**{key: _rebuild(hints[key], item) for key, item in value.items()})
    return value


def _run(name: str, operands: Sequence[Tensor], scalars: Sequence[int], config: str) -> Any:
    """The registered op is functional, so it copies what the reference would update in place."""
    op = Op.from_json(name, config)
    named: dict[str, Any] = dict(zip([*op.inputs(), *op.scalars], [*operands, *scalars], strict=True))
    return op.reference(**named | {key: named[key].clone() for key in op.outputs() if key in named})


def _infer(name: str, operands: Sequence[Tensor], scalars: Sequence[int], config: str) -> Any:
    op = Op.from_json(name, config)
    types = op.inputs()
    dims = bind_dims(types, {key: tensor.shape for key, tensor in zip(types, operands, strict=True)})
    for (key, declared), tensor in zip(types.items(), operands, strict=True):
        sizes = zip(declared.shape, tensor.shape, strict=True)
        if tensor.dtype != DTYPES[declared.dtype] or any(isinstance(d, int) and d != s for d, s in sizes):
            raise TypeError(f"{name}: {key} must be {declared}, not {tensor.dtype}{list(tensor.shape)}")
    results = [operands[0].new_empty(t.sizes(dims), dtype=DTYPES[t.dtype]) for t in op.outputs().values()]
    return results[0] if len(results) == 1 else tuple(results)
