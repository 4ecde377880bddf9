"""Lists a program's op calls without exporting it to MLIR, which takes most of a build's time.

It runs the same functions that the export traces, on `Value`s that hold no data.
"""

from __future__ import annotations

from typing import Any

from sharktank_like import ops
from sharktank_like.ops.base import RECORDER

from ..trace.programs import Function, Program
from .graph import EntryPoint, Value, add_call


def entry_points_of(program: Program) -> list[EntryPoint]:
    """Returns what `read_entry_points` would find in its MLIR."""
    parameters = {name: Value(t.type.dtype, t.type.shape, name) for name, t in program.model.tensors.items()}
    model = program.model.with_parameters(parameters.__getitem__)

    def entry_point(name: str, function: Function) -> EntryPoint:
        entry = EntryPoint(name)

        def record(op: ops.Op, arguments: list[Any]) -> Any:
            if op in program.passes:
                return program.passes[op].body(model, *arguments)
            results = add_call(op, arguments, entry.calls)
            return results[0] if len(results) == 1 else tuple(results)

        for key, kind in function.types.items():
            entry.add_tensor(kind.dtype, kind.shape, mutable=key in function.updates)
        for _ in function.scalars:
            entry.add_scalar()
        token = RECORDER.set(record)
        try:
            results = function.body(model, *entry.arguments)
        finally:
            RECORDER.reset(token)
        for value in results if isinstance(results, tuple) else [results]:
            entry.results.append((value.viewed or value, value.shape))
        return entry

    return [entry_point(name, function) for name, function in program.entry_points.items()]
