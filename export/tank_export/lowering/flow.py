"""Lowers a plain module: each call of an op becomes `flow.dispatch`es of our kernels, amid IREE's own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iree.compiler import ir

from sharktank_like.ops import Op
from sharktank_like.tensors import FP8, bind_dims

from ..kernels.index import Index, Size
from ..kernels.recorder import Backend, Buffer, Executable, Kernel, Recorder
from .body import Body
from .graph import ELEMENT_TYPES, op_of, tensor_type

#: Kernels alone read these, so IREE gets them as bytes. It cannot compile fp8 for CUDA.
_CODES = (*FP8, "u8")
#: A plan takes the branches that it would take if every dynamic size were this. They suit any size.
_LARGE = 2**24
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": operator.floordiv,
    "minsi": min,
    "maxsi": max,
}


@dataclass(frozen=True)
class _Site:
    """An op, and its operands' sizes where the caller knows them. Equal sites share a function."""

    op: Op
    shapes: tuple[tuple[int | None, ...], ...]


def dispatch_ops(module: ir.Module, backend: Backend, folder: Path) -> bool:
    """Edits a torch-dialect module, and says if it has kernels. Their object files go into `folder`.

    An op that the backend has no kernels for keeps its portable body.
    """
    table = ir.SymbolTable(module.operation)
    functions = [op for op in module.body if op.operation.name == "func.func"]
    ops = {
        each.attributes["sym_name"].value: op_of(each) for each in functions if "tank.op" in each.attributes
    }
    ops = {symbol: op for symbol, op in ops.items() if backend.has_kernels(op)}
    planned: dict[_Site, _Function] = {}
    with module.context:
        for function in (function for function in functions if "tank.op" not in function.attributes):
            calls = (op for op in function.regions[0].blocks[0] if op.operation.name == "func.call")
            for call in [call for call in calls if call.attributes["callee"].value in ops]:
                operands = [_uncast(operand) for operand in call.operands]
                shapes = tuple(tuple(tensor_type(operand.type)[0]) for operand in operands)
                site = _Site(ops[call.attributes["callee"].value], shapes)
                if site not in planned:
                    planned[site] = _Function(f"tank.call{len(planned)}", site, backend)
                _redirect(call, operands, planned[site], table)
        for symbol in ops:
            table.erase(table[symbol])
        if planned:
            kernels = dict.fromkeys(
                launch[0] for function in planned.values() for launch in function.launches
            )
            executables, built = backend.build(list(kernels), folder)
            text = "\n".join([executables, *(function.write(built) for function in planned.values())])
            added = ir.Module.parse(text)
            for op in list(added.body):
                module.body.append(op)
    return bool(planned)


def _uncast(value: ir.Value) -> ir.Value:
    is_cast = isinstance(value, ir.OpResult) and value.owner.operation.name == "torch.tensor_static_info_cast"
    return value.owner.operands[0] if is_cast else value


def _redirect(
    call: ir.OpView, operands: Sequence[ir.Value], callee: _Function, table: ir.SymbolTable
) -> None:
    """Replaces a call of a portable body with one of `callee`, which takes builtin tensors."""

    def convert(name: str, value: ir.Value, type_: Any) -> ir.Value:
        return ir.Operation.create(name, [ir.Type.parse(str(type_))], [value]).result

    with ir.InsertionPoint(call), call.location:
        arguments, converted = [], []
        for operand, buffer in zip(operands, callee.inputs, strict=True):
            if buffer.dtype in _CODES:
                converted.append(operand.owner)
                arguments.append(_load_as_bytes(operand.owner.operands[0].owner, buffer, table))
            else:
                arguments.append(convert("torch_c.to_builtin_tensor", operand, _type(buffer)))
        symbol = {"callee": ir.FlatSymbolRefAttr.get(callee.name)}
        types = [ir.Type.parse(_type(buffer)) for buffer in callee.outputs]
        results = ir.Operation.create("util.call", types, arguments, symbol).results
        for old, new, buffer in zip(call.results, results, callee.outputs, strict=True):
            own = f"!torch.vtensor<[{','.join(_sizes(buffer))}],{ELEMENT_TYPES[buffer.dtype]}>"
            new = convert("torch_c.from_builtin_tensor", new, own)
            old.replace_all_uses_with(convert("torch.tensor_static_info_cast", new, old.type))
    call.erase()
    for op in converted:
        if not any(True for _ in op.result.uses):
            op.erase()


def _load_as_bytes(load: ir.OpView, buffer: Buffer, table: ir.SymbolTable) -> ir.Value:
    attributes, type_ = table[load.attributes["global"].value].attributes, ir.Type.parse(_type(buffer))
    parameter = str(attributes["initial_value"]).rsplit(" : ", 1)[0]
    attributes["type"] = ir.TypeAttr.get(type_)
    attributes["initial_value"] = ir.Attribute.parse(f"{parameter} : {type_}")
    load.result.set_type(type_)
    return load.result


def _sizes(buffer: Buffer) -> list[str]:
    return [str(size) if isinstance(size, int) else "?" for size in buffer.shape]


def _type(buffer: Buffer) -> str:
    element = "i8" if buffer.dtype in _CODES else ELEMENT_TYPES[buffer.dtype]
    return f"tensor<{'x'.join([*_sizes(buffer), element])}>"


def _when_large(size: Size) -> int:
    if isinstance(size, int):
        return size
    return _ARITHMETIC[size.name](*map(_when_large, size.operands)) if size.operands else _LARGE


class _Function(Recorder):
    """Plans one site, and writes its launches as a `util.func`. A buffer's handle is its name."""

    allows_aliases = False

    def __init__(self, name: str, site: _Site, backend: Backend) -> None:
        super().__init__(backend)
        self.name, self._scratches, types = name, 0, site.op.inputs()
        self.launches: list[tuple[Kernel, Sequence[Size], Sequence[Buffer], Sequence[Size]]] = []
        shapes = {
            key: tuple(Index(f"%{key}_{axis}") if size is None else size for axis, size in enumerate(shape))
            for key, shape in zip(types, site.shapes, strict=True)
        }
        dims = bind_dims(types, shapes)
        self.inputs = [Buffer(key, type_.dtype, shapes[key]) for key, type_ in types.items()]
        self.outputs = [Buffer(key, t.dtype, t.sizes(dims)) for key, t in site.op.outputs().items()]
        backend.plan(site.op, self, {buffer.handle: buffer for buffer in self.inputs + self.outputs})

    def dispatch(
        self, kernel: Kernel, grid: Sequence[Size], buffers: Sequence[Buffer], scalars: Sequence[Size]
    ) -> None:
        self.launches.append((kernel, grid, buffers, scalars))

    def scratch(self, dtype: str, *shape: Size) -> Buffer:
        self._scratches += 1
        return Buffer(f"scratch{self._scratches}", dtype, shape)

    def when(self, positive: Size, body: Callable[[], None]) -> None:
        if _when_large(positive) > 0:
            body()

    def write(self, built: Mapping[Kernel, Executable]) -> str:
        body, values = Body(), {buffer.handle: f"%{buffer.handle}" for buffer in self.inputs}
        for buffer in self.inputs:
            for axis, size in enumerate(buffer.shape):
                if isinstance(size, Index):
                    body.line(
                        f"{size.name} = tensor.dim %{buffer.handle}, {body.index(axis)} : {_type(buffer)}"
                    )

        def sized(buffer: Buffer) -> str:
            dynamic = body.indices(size for size in buffer.shape if isinstance(size, Index))
            return _type(buffer) + (f"{{{dynamic}}}" if dynamic else "")

        for i, (kernel, grid, buffers, scalars) in enumerate(self.launches):
            # Results are tied to operands, so that the bindings are in the kernel's order.
            for buffer in buffers:
                if buffer.handle not in values:
                    values[buffer.handle] = body.define(f"flow.tensor.alloca : {sized(buffer)}")
            named = zip(kernel.buffers, buffers, strict=True)
            written = {f"%{name}_after{i}": buffer for (name, _), buffer in named if name in kernel.writes}
            constants = [body.i32(size) for size in built[kernel].constants(scalars)]
            operands = ", ".join(constants + [values[buffer.handle] for buffer in buffers])
            types = ", ".join(["i32"] * len(constants) + [sized(buffer) for buffer in buffers])
            results = ", ".join(f"{values[buffer.handle]} as {sized(buffer)}" for buffer in written.values())
            body.line(
                f"{', '.join(written)} = flow.dispatch {built[kernel].symbol}[{body.indices(grid)}]"
                f"({operands}) : ({types}) -> ({results})"
            )
            values |= {buffer.handle: result for result, buffer in written.items()}
        arguments = ", ".join(f"%{buffer.handle}: {_type(buffer)}" for buffer in self.inputs)
        result_types = ", ".join(map(_type, self.outputs))
        body.line(f"util.return {', '.join(values[b.handle] for b in self.outputs)} : {result_types}")
        return f"util.func private @{self.name}({arguments}) -> ({result_types}) {{\n{body}\n}}"
