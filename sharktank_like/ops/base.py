"""What every op shares: a frozen configuration, typed operands, and a `torch.library` entry."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from ..fields import unknown_key
from ..tensors import DTYPES, TensorType, bind_dims
from .migrations import MIGRATIONS

#: Every op is listed here under its name and version.
OPS: dict[tuple[str, int], type[Op]] = {}
#: While it is set, it gets each op with its operands in order, and gives the results.
RECORDER = contextvars.ContextVar[Callable[["Op", list[Any]], Any] | None]("recorder", default=None)
#: An op's file that was changed after this time may not be the code that is running.
IMPORTED_AT = time.time()
_LIBRARY = torch.library.Library("tank", "DEF")


@dataclasses.dataclass(frozen=True)
class Op:
    """An op with its configuration. Call it with its operands as keywords.

    Exported programs hold `name`, `version` and the fields, and later releases must compile them: give a
    new field a default that keeps the old meaning, or raise `version` and add a line to `migrations.py`.
    """

    name: ClassVar[str]
    version: ClassVar[int]
    #: Integer operands, which may differ between calls that share one compiled body.
    scalars: ClassVar[tuple[str, ...]] = ()
    #: The inputs that only some configurations have.
    optional: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, name: str | None = None, version: int = 1) -> None:
        if name is None:  # It is only a base of other ops.
            return
        cls.name, cls.version = name, version
        if OPS.setdefault((name, version), cls) is not cls:
            raise TypeError(f"There is already a version {version} of the op {name!r}.")

    @property
    def is_free_torch(self) -> bool:
        """tank's own references keep to what IREE gets right. Any other needs repairs, and has no kernel."""
        return not type(self).__module__.startswith("sharktank_like.")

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
        if record := RECORDER.get():
            return record(self, [*tensors, *scalars])
        if any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return _operator(len(self.outputs()))(tensors, scalars, self.name, self.version, self.to_json())
        return self.reference(**operands)

    def in_words(self) -> str:
        return f"the op {self.name}"

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    @staticmethod
    @functools.cache
    def from_json(name: str, version: int, config: str) -> Op:
        """Raises KeyError or ValueError for what only a later release knows."""
        fields = json.loads(config)
        while (name, version) in MIGRATIONS:
            fields, version = MIGRATIONS[name, version](fields), version + 1
        op = msgspec.convert(fields, OPS[name, version])
        if key := unknown_key(fields, op):
            raise KeyError(key)
        return op


class Loop(Op):
    """The body of a loop in another op's reference, since a trace cannot hold a Python loop over the rows.

    Its one scalar is the index, and all of its outputs update an input.
    """

    def repeat(self, count: int, **operands: Tensor) -> tuple[Tensor, ...]:
        """Runs the body for each index below `count`, and returns the last outputs."""
        (index,) = self.scalars
        if any(isinstance(tensor, FakeTensor) for tensor in operands.values()):
            return self(**operands, **{index: count})
        for i in range(count):
            operands |= zip(self.outputs(), self.reference(**operands, **{index: i}), strict=True)
        return tuple(operands[name] for name in self.outputs())


@functools.cache
def _operator(results: int) -> Any:
    """What a trace holds in place of any op that has this many results."""
    name, returns = f"call{results}", ", ".join(["Tensor"] * results)
    _LIBRARY.define(
        f"{name}(Tensor[] operands, SymInt[] scalars, str name, int version, str config) -> ({returns})"
    )
    _LIBRARY.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tank::{name}", _infer, lib=_LIBRARY)
    return getattr(torch.ops.tank, name)


def _run(operands: Sequence[Tensor], scalars: Sequence[int], *identity: Any) -> Any:
    """The registered op is functional, so it copies what the reference would update in place."""
    op = Op.from_json(*identity)
    named: dict[str, Any] = dict(zip([*op.inputs(), *op.scalars], [*operands, *scalars], strict=True))
    return op.reference(**named | {key: named[key].clone() for key in op.outputs() if key in named})


def check_operands(op: Op, operands: Mapping[str, Tensor]) -> dict[str, Any]:
    """Refuses tensors of other types than the op takes. Returns the value of each of its `Dim`s."""
    types = op.inputs()
    for key, declared in types.items():
        tensor = operands[key]
        fits = tensor.dtype == DTYPES[declared.dtype] and tensor.ndim == len(declared.shape)
        sizes = zip(declared.shape, tensor.shape, strict=False)
        if not fits or any(isinstance(wanted, int) and wanted != size for wanted, size in sizes):
            raise TypeError(f"{op.name}: {key} must be {declared}, not {tensor.dtype}{list(tensor.shape)}")
    return bind_dims(types, {key: tensor.shape for key, tensor in operands.items()})


def _infer(operands: Sequence[Tensor], scalars: Sequence[int], *identity: Any) -> Any:
    op = Op.from_json(*identity)
    dims = check_operands(op, dict(zip(op.inputs(), operands, strict=True)))
    results = [operands[0].new_empty(t.sizes(dims), dtype=DTYPES[t.dtype]) for t in op.outputs().values()]
    return results[0] if len(results) == 1 else tuple(results)
