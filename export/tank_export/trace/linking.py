"""Traces functions made of ops into one MLIR module, where each op is a call to its portable body.

The body of an op is a private function whose attributes `tank.op`, `tank.version` and `tank.config` say
what it computes. `tank compile` may replace it with a tuned body.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from iree.compiler import ir
from torch.export import ExportedProgram

from sharktank_like.ops import Op, PlainTorch
from sharktank_like.ops.base import Loop
from sharktank_like.tensors import DTYPES, Dim, TensorType

from . import turbine
from .fp8 import in_software
from .gathers import isolate_gathers
from .loops import repeat_call
from .views import lower_views

Trace = ExportedProgram | torch.fx.GraphModule
_OPERATOR_PREFIX = "torch.tank."


class _Function(torch.nn.Module):
    def __init__(self, body: Callable[..., Any]) -> None:
        super().__init__()
        self.body = body

    def forward(self, *args: Any) -> Any:
        return self.body(*args)


def trace_function(
    body: Callable[..., Any] | torch.nn.Module,
    tensors: Mapping[str, TensorType],
    scalars: Sequence[str],
    is_free_torch: bool,
) -> ExportedProgram:
    """Traces `body(*tensors, *scalars)` from types alone. It must not be specialized for any size."""
    names = sorted({size.name for t in tensors.values() for size in t.shape if isinstance(size, Dim)})
    # The sizes are distinct and above 1, so that the tracer takes none for a constant or for another.
    # A page list is divided by the number of a page's parts, and that quotient must be above 1 too.
    sizes = {name: 1021 if name == "pages" else 3 + 2 * i for i, name in enumerate(names)}
    # The examples are never written to, so they take no memory. Constants made beside them keep their values.
    args: list[Any] = [torch.empty(t.sizes(sizes), dtype=DTYPES[t.dtype]) for t in tensors.values()]
    dynamic = torch.export.Dim.DYNAMIC
    shapes: list[Any] = [
        {axis: dynamic for axis, size in enumerate(t.shape) if isinstance(size, Dim)}
        for t in tensors.values()
    ]
    args += [2] * len(scalars)
    shapes += [dynamic] * len(scalars)
    return turbine.trace(_Function(body), tuple(args), (tuple(shapes),), is_free_torch)


@functools.lru_cache(maxsize=256)
def trace_body(op: Op) -> Trace:
    """Traces the op's reference, which is its portable body."""
    names = [*op.inputs(), *op.scalars]

    def reference(*args: Any) -> Any:
        return op.reference(**dict(zip(names, args, strict=True)))

    if isinstance(op, PlainTorch):
        return turbine.trace_pure(reference, list(op.inputs().values()))
    if op.is_free_torch:
        return trace_function(reference, op.inputs(), op.scalars, is_free_torch=True)
    program = trace_function(in_software(reference), op.inputs(), op.scalars, is_free_torch=False)
    # References write in place only by `x = x.index_put_(...)`. Swapping that halves the time of the export.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.index_put_.default):
        node.target = torch.ops.aten.index_put.default
    return program


def link(public: Mapping[str, ExportedProgram], given: Mapping[Op, Trace] | None = None) -> ir.Operation:
    """Returns a module with the `public` functions. Ops in `given` get that body and not their reference."""
    bodies = dict(given or {})
    for program in [*public.values(), *bodies.values()]:
        for op in _ops_of(program):
            if op not in bodies:
                bodies[op] = trace_body(op)
    counts: collections.Counter[str] = collections.Counter()
    symbols = {}
    for op in bodies:
        symbols[op] = f"tank.{op.name}.v{op.version}.{counts[op.name]}"
        counts[op.name] += 1

    module = turbine.to_mlir({**public, **{symbols[op]: body for op, body in bodies.items()}})
    table, ops = ir.SymbolTable(module), {symbol: op for op, symbol in symbols.items()}
    with module.context, ir.Location.unknown():
        for op, symbol in symbols.items():
            attributes = table[symbol].attributes
            attributes["sym_visibility"] = ir.StringAttr.get("private")
            attributes["tank.op"] = ir.StringAttr.get(op.name)
            attributes["tank.version"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), op.version)
            attributes["tank.config"] = ir.StringAttr.get(op.to_json())
        for function in module.regions[0].blocks[0]:
            if function.operation.name == "func.func":
                isolate_gathers(function)
                _operators_to_calls(function, symbols, table)
            if "tank.op" in function.attributes and ops[function.attributes["sym_name"].value].is_free_torch:
                lower_views(function, but_rows=True)
    module.verify()
    return module


def _ops_of(program: Trace) -> Iterator[Op]:
    for node in program.graph.nodes:
        if getattr(node.target, "namespace", None) == "tank":
            yield Op.from_json(*node.args[2:])


def _operators_to_calls(function: ir.OpView, symbols: Mapping[Op, str], table: ir.SymbolTable) -> None:
    """Turbine leaves a `torch.operator` on lists of tensors and of ints. Makes each a flat call."""
    for operator in list(function.regions[0].blocks[0]):
        if operator.operation.name != "torch.operator":
            continue
        name = operator.attributes["name"].value
        if not name.startswith(_OPERATOR_PREFIX):
            continue
        tensors, scalars, *identity = (operand.owner for operand in operator.operands)
        op = Op.from_json(*(constant.attributes["value"].value for constant in identity))
        signature = table[symbols[op]].attributes["function_type"].value
        with ir.InsertionPoint(operator):
            arguments = map(_cast, [*tensors.operands, *scalars.operands], signature.inputs)
            callee = {"callee": ir.FlatSymbolRefAttr.get(symbols[op])}
            call = ir.Operation.create("func.call", list(signature.results), list(arguments), callee)
            results = repeat_call(call, op) if isinstance(op, Loop) else call.results
            for old, new in zip(operator.results, results, strict=True):
                old.replace_all_uses_with(_cast(new, old.type))
        for dead in (operator, tensors, scalars, *identity):
            if not any(True for result in dead.results for _ in result.uses):
                dead.erase()


def _cast(value: ir.Value, type_: ir.Type) -> ir.Value:
    """A body has dynamic sizes where its caller may know them."""
    if value.type == type_:
        return value
    return ir.Operation.create("torch.tensor_static_info_cast", [type_], [value]).result
