"""A program's lists of op calls without exporting it, which takes most of a build's time."""

from __future__ import annotations

from typing import Any

from sharktank_like import ops
from sharktank_like.model.transformer import Transformer
from sharktank_like.ops.base import RECORDER

from ..kernels.index import Index
from ..trace.programs import Function, Program
from .graph import EntryPoint, Value, add_call


def entry_points_of(program: Program) -> list[EntryPoint]:
    """What `read_entry_points` would find in its MLIR."""
    checkpoint = program.model.checkpoint
    parameters = {name: Value(t.type.dtype, t.type.shape, name) for name, t in checkpoint.tensors.items()}
    model = Transformer(checkpoint, program.model.numerics, parameters.__getitem__)  # type: ignore[arg-type]

    def entry_point(name: str, function: Function) -> EntryPoint:
        entry = EntryPoint(name)

        def record(op: ops.Op, arguments: list[Any]) -> Any:
            if op in program.passes:
                return program.passes[op].body(model, *arguments)
            results = add_call(op, arguments, entry.calls)
            return results[0] if len(results) == 1 else tuple(results)

        for i, kind in enumerate(function.types.values()):
            shape = (
                size if isinstance(size, int) else Index(f"%arg{i}_{j}") for j, size in enumerate(kind.shape)
            )
            entry.arguments.append(Value(kind.dtype, tuple(shape)))
        entry.arguments += [Index(f"%arg{len(function.types) + i}") for i in range(len(function.scalars))]
        entry.mutable = [key in function.updates for key in (*function.types, *function.scalars)]
        token = RECORDER.set(record)
        try:
            results = function.body(model, *entry.arguments)
        finally:
            RECORDER.reset(token)
        for value in results if isinstance(results, tuple) else [results]:
            entry.results.append((value.viewed or value, value.shape))
        return entry

    return [entry_point(name, function) for name, function in program.entry_points.items()]
