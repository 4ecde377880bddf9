"""Reads an exported language model back as flat lists of op calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from iree.compiler import ir

from sharktank_like.families.registry import load_installed
from sharktank_like.ops import OPS, Op
from sharktank_like.tensors import bind_dims
from tank_runtime.errors import CompileError

from ..kernels.index import Index, Size, product

ELEMENT_TYPES = {
    "f32": "f32",
    "bf16": "bf16",
    "f16": "f16",
    "fp8_fn": "f8E4M3FN",
    "fp8_fnuz": "f8E4M3FNUZ",
    "u8": "i8",
    "i32": "i32",
    "i64": "i64",
}
_DTYPES = {element: dtype for dtype, element in ELEMENT_TYPES.items()}
#: Ops that give their operand another type or shape, and leave its bytes alone.
_ALIASES = {
    "torch.copy.to_vtensor",
    "torch_c.from_builtin_tensor",
    "torch.aten.view",
    "torch.tensor_static_info_cast",
}
#: Ops that only feed those above.
_IGNORED = ("torch.constant.", "torch.prim.", "torch.aten.size.", "torch.overwrite.", "torch.aten.mul.int")


@dataclass(eq=False)
class Value:
    """A tensor: an argument, a parameter or an op's result."""

    dtype: str
    shape: tuple[Size, ...]
    parameter: str | None = None


@dataclass(frozen=True)
class Call:
    op: Op
    #: Inputs, outputs and scalars by name. An input that is updated in place appears once.
    operands: dict[str, Any]


@dataclass
class EntryPoint:
    name: str
    #: A `Value` or, for an integer, an `Index`. Dynamic sizes are named `%argI_J`.
    arguments: list[Any] = field(default_factory=list)
    #: Which arguments are updated in place.
    mutable: list[bool] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    #: Each result, and the shape in which it is returned.
    results: list[tuple[Value, tuple[Size, ...]]] = field(default_factory=list)

    def add_tensor(self, dtype: str, shape: Sequence[object], mutable: bool = False) -> Value:
        """Appends a tensor argument. Each size that is not an integer becomes a dynamic one."""
        at = len(self.arguments)
        sizes = (size if isinstance(size, int) else Index(f"%arg{at}_{j}") for j, size in enumerate(shape))
        self.arguments.append(Value(dtype, tuple(sizes)))
        self.mutable.append(mutable)
        return self.arguments[-1]

    def add_scalar(self) -> Index:
        """Appends an integer argument."""
        self.arguments.append(Index(f"%arg{len(self.arguments)}"))
        self.mutable.append(False)
        return self.arguments[-1]


def op_of(function: ir.OpView) -> Op:
    """The op that a function is the portable body of."""
    name, version = function.attributes["tank.op"].value, function.attributes["tank.version"].value
    if all(name != known for known, _ in OPS):
        load_installed()
    try:
        return Op.from_json(name, version, function.attributes["tank.config"].value)
    except (KeyError, ValueError):
        raise CompileError(
            f"The program uses version {version} of the op {name!r}, which needs a later tank or the package "
            "that defines it."
        ) from None


def tensor_type(type_: ir.Type) -> tuple[list[int | None], str]:
    """The sizes, None where dynamic, and the dtype of a torch tensor type. IREE has no bindings for those."""
    kind, _, fields = str(type_).removesuffix(">").partition("<[")
    sizes, _, element = fields.partition("],")
    if kind not in ("!torch.tensor", "!torch.vtensor"):
        raise CompileError(f"Expected a tensor in the program, not {type_}.")
    return [None if size == "?" else int(size) for size in sizes.split(",") if size], _DTYPES[
        element.lstrip("su")
    ]


def add_call(op: Op, arguments: list[Any], calls: list[Call]) -> list[Value]:
    """Appends a call of `op` to `calls`, and returns its results."""
    inputs = op.inputs()
    operands = dict(zip([*inputs, *op.scalars], arguments, strict=True))
    dims = bind_dims(inputs, {name: operands[name].shape for name in inputs})
    for name, type_ in op.outputs().items():
        operands.setdefault(name, Value(type_.dtype, type_.sizes(dims)))
    calls.append(Call(op, operands))
    return [operands[name] for name in op.outputs()]


def read_entry_points(module: ir.Operation) -> list[EntryPoint]:
    reader = _Reader(module)
    functions = (op for op in module.regions[0].blocks[0] if op.operation.name == "func.func")
    return [
        reader.entry_point(function) for function in functions if "sym_visibility" not in function.attributes
    ]


class _Reader:
    def __init__(self, module: ir.Operation) -> None:
        self.symbols = ir.SymbolTable(module)
        self.parameters: dict[str, Value] = {}

    def entry_point(self, function: ir.OpView) -> EntryPoint:
        entry = EntryPoint(function.attributes["sym_name"].value)
        for argument in function.regions[0].blocks[0].arguments:
            if str(argument.type) == "!torch.int":
                entry.add_scalar()
            else:
                sizes, dtype = tensor_type(argument.type)
                entry.add_tensor(dtype, sizes, mutable=str(argument.type).startswith("!torch.tensor"))
        values = self._inline(function, entry.arguments, entry.calls)
        for value, type_ in zip(values, function.attributes["function_type"].value.results, strict=True):
            sizes, _ = tensor_type(type_)
            rest = product(value.shape) // math.prod(size for size in sizes if size is not None)
            entry.results.append((value, tuple(rest if size is None else size for size in sizes)))
        return entry

    def _inline(self, function: ir.OpView, arguments: list[Any], calls: list[Call]) -> list[Any]:
        block = function.regions[0].blocks[0]
        known = dict(zip(block.arguments, arguments, strict=True))
        *body, terminator = block
        for op in body:
            name = op.operation.name
            if name == "func.call":
                callee = self.symbols[op.attributes["callee"].value]
                results = self._call(callee, [known[operand] for operand in op.operands], calls)
                known.update(zip(op.results, results, strict=True))
            elif name == "util.global.load":
                known[op.result] = self._parameter(op.attributes["global"].value)
            elif name == "torch.constant.int":
                known[op.result] = op.attributes["value"].value
            elif name == "torch.aten.copy":
                known[op.result] = known[op.operands[1]]
            elif name in _ALIASES:
                known[op.result] = known[op.operands[0]]
            elif not name.startswith(_IGNORED):
                raise CompileError(
                    f"The program has {name} outside any op, so tank did not export it as it is."
                )
        return [known[operand] for operand in terminator.operands]

    def _call(self, callee: ir.OpView, arguments: list[Any], calls: list[Call]) -> list[Any]:
        if "tank.alias" in callee.attributes:
            return arguments[:1]
        if callee.attributes["tank.op"].value == "forward":
            return self._inline(callee, arguments, calls)
        return add_call(op_of(callee), arguments, calls)

    def _parameter(self, symbol: str) -> Value:
        if symbol not in self.parameters:
            attributes = self.symbols[symbol].attributes
            type_ = attributes["type"].value
            literal = str(attributes["initial_value"]).partition("::")[2].rpartition('"')[0] + '"'
            name = ir.Attribute.parse(literal, type_.context).value
            dtype = _DTYPES[str(type_.element_type).removeprefix("u")]
            self.parameters[symbol] = Value(dtype, tuple(type_.shape), name)
        return self.parameters[symbol]
