"""Exports a program to torch-dialect MLIR from shapes alone.

Only the ops are traced, each once however many layers call it. The functions that call them are written
from the list of their calls, so a deep model exports as quickly as a shallow one.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from iree.compiler import ir

from sharktank_like.ops import Op
from sharktank_like.progress import progress
from sharktank_like.tensors import TensorType

from ..lowering.direct import entry_points_of
from ..lowering.graph import EntryPoint, Value
from ..templates import quoted
from ..trace.bodies import body_of
from ..trace.programs import Program
from .functions import Callee, declared_callee, function_text, global_text, in_place_text


def export_program(program: Program, path: Path) -> None:
    entries = entry_points_of(program._replace(passes={}))
    passes = dict.fromkeys(call.op for entry in entries for call in entry.calls if call.op in program.passes)
    symbols = _symbols(passes)
    inner = entry_points_of(program._replace(entry_points={symbols[op]: program.passes[op] for op in passes}))
    parameters = {name: tensor.type for name, tensor in program.model.tensors.items()}
    _write(entries, dict(zip(passes, inner, strict=True)), parameters, path)


def export_again(entries: Sequence[EntryPoint], path: Path) -> None:
    """Writes entry points that were read from a file, with today's bodies for their ops."""
    operands = (value for entry in entries for call in entry.calls for value in call.operands.values())
    values = (value for value in operands if isinstance(value, Value))
    _write(entries, {}, {v.parameter: TensorType(v.shape, v.dtype) for v in values if v.parameter}, path)


def _write(
    entries: Sequence[EntryPoint],
    passes: Mapping[Op, EntryPoint],
    parameters: Mapping[str, TensorType],
    path: Path,
) -> None:
    symbols = _symbols(call.op for entry in (*entries, *passes.values()) for call in entry.calls)
    with ir.Context(), ir.Location.unknown():
        bodies = _bodies([op for op in symbols if op not in passes])
        callees = {op: declared_callee(op, symbols[op]) for op in passes}
        for op, body in bodies.items():
            signature = body.body.operations[0].attributes["function_type"].value
            callees[op] = Callee(symbols[op], [*map(str, signature.inputs)], [*map(str, signature.results)])
        parts = [global_text(name, type_) for name, type_ in parameters.items()]
        parts += [function_text(entry, callees) for entry in entries]
        parts += [function_text(entry, callees, op) for op, entry in passes.items()]
        parts += [in_place_text(entries)]
        # The parser needs a declaration of each callee. Its body then takes that place.
        parts += [
            f"func.func private @{quoted(symbol)}({', '.join(inputs)}) -> ({', '.join(results)})"
            for symbol, inputs, results in (callees[op] for op in bodies)
        ]
        module = ir.Module.parse("module @module {\n" + "\n".join(parts) + "\n}")
        table = ir.SymbolTable(module.operation)
        for op, body in bodies.items():
            table.erase(table[symbols[op]])
            for function in _renamed(body, symbols[op]):
                module.body.append(function)
        module.operation.verify()
        path.write_text(module.operation.get_asm(assume_verified=True), encoding="utf-8")


def _symbols(ops: Iterable[Op]) -> dict[Op, str]:
    counts: collections.Counter[str] = collections.Counter()
    symbols = {}
    for op in dict.fromkeys(ops):
        symbols[op] = f"tank.{op.name}.v{op.version}.{counts[op.name]}"
        counts[op.name] += 1
    return symbols


def _renamed(body: ir.Module, symbol: str) -> list[ir.OpView]:
    """Returns the functions of a body. The first is called `symbol`, and the others are named after it."""
    first, *callees = body.body.operations
    ir.SymbolTable.set_symbol_name(first, symbol)
    for callee in callees:
        old = callee.attributes["sym_name"].value
        new = f"{symbol}.{old.removeprefix('tank.')}"
        for function in (first, *callees):
            ir.SymbolTable.replace_all_symbol_uses(old, new, function)
        ir.SymbolTable.set_symbol_name(callee, new)
    return [first, *callees]


def _bodies(ops: list[Op]) -> dict[Op, ir.Module]:
    """Parses all into one context, which renames constants whose names clash."""
    bodies = {}
    with progress("Tracing ops", len(ops), "op") as bar:
        for op in ops:
            bodies[op] = ir.Module.parse(body_of(op))
            bar.update()
    return bodies
