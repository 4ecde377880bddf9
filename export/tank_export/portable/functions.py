"""Writes a list of op calls as a function of the torch dialect, in the form that turbine gives one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sharktank_like.ops import Op
from sharktank_like.tensors import DTYPES, TensorType

from ..kernels.index import Index, Size, smaller
from ..lowering.body import Body
from ..lowering.graph import ELEMENT_TYPES, Call, EntryPoint, Value
from ..templates import quoted, render

_INT = "!torch.int"
#: The torch dialect says whether an integer has a sign.
_TORCH_ELEMENTS = ELEMENT_TYPES | {"u8": "ui8", "i32": "si32", "i64": "si64"}


class Callee(NamedTuple):
    symbol: str
    inputs: Sequence[str]
    results: Sequence[str]


class _Typed(NamedTuple):
    """An SSA value and its type."""

    name: str
    type: str


def declared_callee(op: Op, symbol: str) -> Callee:
    inputs, results = ([_torch_type(t) for t in types.values()] for types in (op.inputs(), op.outputs()))
    return Callee(symbol, inputs + [_INT] * len(op.scalars), results)


def global_text(name: str, type_: TensorType) -> str:
    parameter = f'#flow.parameter.named<"model"::{quoted(name)}>'
    return f"util.global private {_global_symbol(name)} = {parameter} : {_builtin_type(type_)}"


def in_place_text(entries: Iterable[EntryPoint]) -> str:
    """The functions that `function_text` calls for each kind of pool."""
    arguments = (pair for entry in entries for pair in zip(entry.arguments, entry.mutable, strict=True))
    pools = {_pool_name(value): value for value, mutable in arguments if mutable}
    return "\n".join(
        render(
            __file__,
            "in_place.mlir",
            name=name,
            type=_torch_type(pool),
            builtin=_builtin_type(pool),
            element=ELEMENT_TYPES[pool.dtype],
            bits=f"i{8 * DTYPES[pool.dtype].itemsize}",
            elements=pool.shape[1],
            probed=smaller(pool.shape[1], 16),
        )
        for name, pool in pools.items()
    )


def function_text(entry: EntryPoint, callees: Mapping[Op, Callee], body_of: Op | None = None) -> str:
    """Writes a public function, or else the private one that is the body of an op."""
    writer, arguments = _Writer(), []
    for i, (value, mutable) in enumerate(zip(entry.arguments, entry.mutable, strict=True)):
        arguments.append(writer.argument(f"%arg{i}", value, mutable))
    for call in entry.calls:
        writer.call(call, callees[call.op])
    for argument, value, mutable in zip(arguments, entry.arguments, entry.mutable, strict=True):
        if mutable:
            writer.write_back(value, argument)
    results = [writer.viewed(value, shape) for value, shape in entry.results]
    attributes = ["torch.assume_strict_symbolic_shapes"]
    if body_of:
        attributes += [f"tank.op = {quoted(body_of.name)}", f"tank.version = {body_of.version} : i64"]
        attributes += [f"tank.config = {quoted(body_of.to_json())}"]
    return (
        f"func.func {'private' if body_of else ''} @{quoted(entry.name)}"
        f"({', '.join(f'{name}: {type_}' for name, type_ in arguments)}) -> ({_types(results)}) "
        f"attributes {{{', '.join(attributes)}}} {{\n{writer.body}\n"
        f"  return {f'{_names(results)} : {_types(results)}' if results else ''}\n}}"
    )


class _Writer:
    def __init__(self) -> None:
        self.body = Body()
        #: A tensor that is updated in place is a new SSA value after each update.
        self.latest: dict[Value, _Typed] = {}
        #: Each dynamic size is an axis of an argument.
        self.axes: dict[Index, tuple[_Typed, int]] = {}
        #: Each pool as the caller gave it.
        self.pools: dict[Value, _Typed] = {}
        self.calls = 0

    def argument(self, name: str, value: Value | Index, mutable: bool) -> _Typed:
        if not isinstance(value, Value):
            return _Typed(name, _INT)
        given = held = _Typed(name, _torch_type(value))
        if mutable:
            given = _Typed(name, held.type.replace("vtensor", "tensor"))
            pool = _Typed(self.body.define(f"torch.copy.to_vtensor {name} : {held.type}"), held.type)
            self.pools[value], held = pool, self._in_place("borrow", value, [pool])
        self.latest[value] = held
        self.axes |= {size: (held, axis) for axis, size in enumerate(value.shape) if isinstance(size, Index)}
        return given

    def write_back(self, value: Value, argument: _Typed) -> None:
        pending = self._in_place(
            "pending", value, [self.tensor(value, _torch_type(value)), self.pools[value]]
        )
        self.body.line(
            f"torch.overwrite.tensor.contents {pending.name} overwrites {argument.name} "
            f": {pending.type}, {argument.type}"
        )

    def _in_place(self, function: str, pool: Value, arguments: list[_Typed]) -> _Typed:
        call = f"call @tank.{function}.{_pool_name(pool)}({_names(arguments)}) : ({_types(arguments)})"
        return _Typed(self.body.define(f"{call} -> {_torch_type(pool)}"), _torch_type(pool))

    def call(self, call: Call, callee: Callee) -> None:
        operands = [call.operands[name] for name in (*call.op.inputs(), *call.op.scalars)]
        arguments = [
            self.tensor(operand, type_) if isinstance(operand, Value) else self.integer(operand)
            for operand, type_ in zip(operands, callee.inputs, strict=True)
        ]
        name, self.calls = f"%call{self.calls}", self.calls + 1
        self.body.line(
            f"{name}:{len(callee.results)} = call @{quoted(callee.symbol)}({_names(arguments)}) "
            f": ({_types(arguments)}) -> ({', '.join(callee.results)})"
        )
        for i, (output, type_) in enumerate(zip(call.op.outputs(), callee.results, strict=True)):
            self.latest[call.operands[output]] = _Typed(f"{name}#{i}", type_)

    def tensor(self, value: Value, type_: str) -> _Typed:
        """A body has dynamic sizes where its caller may know them."""
        held = self._held(value)
        if held.type == type_:
            return held
        cast = f"torch.tensor_static_info_cast {held.name} : {held.type} to {type_}"
        return _Typed(self.body.pure(cast), type_)

    def viewed(self, value: Value, shape: tuple[Size, ...]) -> _Typed:
        type_ = _torch_type(TensorType(shape, value.dtype))
        if shape == value.shape:
            return self.tensor(value, type_)
        # The view works out a size that is not an argument's.
        sizes = [self.integer(size if isinstance(size, int) or size in self.axes else -1) for size in shape]
        held = self._held(value)
        listed = self.body.pure(
            f"torch.prim.ListConstruct {_names(sizes)} : ({_types(sizes)}) -> !torch.list<int>"
        )
        view = f"torch.aten.view {held.name}, {listed} : {held.type}, !torch.list<int> -> {type_}"
        return _Typed(self.body.pure(view), type_)

    def integer(self, size: Size) -> _Typed:
        if not isinstance(size, Index):
            return _Typed(self.body.pure(f"torch.constant.int {size}"), _INT)
        if size not in self.axes:
            assert not size.operands, "An op's integer is a constant, an argument or an argument's size."
            return _Typed(size.name, _INT)
        tensor, axis = self.axes[size]
        read = f"torch.aten.size.int {tensor.name}, {self.integer(axis).name} : {tensor.type}, {_INT}"
        return _Typed(self.body.pure(f"{read} -> {_INT}"), _INT)

    def _held(self, value: Value) -> _Typed:
        if value not in self.latest:
            assert value.parameter
            builtin, type_ = _builtin_type(value), _torch_type(value)
            loaded = self.body.define(f"util.global.load {_global_symbol(value.parameter)} : {builtin}")
            converted = self.body.define(f"torch_c.from_builtin_tensor {loaded} : {builtin} -> {type_}")
            self.latest[value] = _Typed(converted, type_)
        return self.latest[value]


def _pool_name(pool: Value) -> str:
    return f"{pool.shape[1]}x{pool.dtype}"


def _global_symbol(parameter: str) -> str:
    return f"@{quoted(f'__auto.{parameter}')}"


def _sizes(shape: Sequence[Any]) -> list[str]:
    return [str(size) if isinstance(size, int) else "?" for size in shape]


def _torch_type(tensor: Value | TensorType) -> str:
    return f"!torch.vtensor<[{','.join(_sizes(tensor.shape))}],{_TORCH_ELEMENTS[tensor.dtype]}>"


def _builtin_type(tensor: Value | TensorType) -> str:
    return f"tensor<{'x'.join([*_sizes(tensor.shape), ELEMENT_TYPES[tensor.dtype]])}>"


def _names(values: Sequence[_Typed]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Sequence[_Typed]) -> str:
    return ", ".join(value.type for value in values)
