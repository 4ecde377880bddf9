"""Lists a program's op calls, by running its functions on tensors that hold no data.

Whatever a layer computes between ops becomes an op too, a `PlainTorch`.
"""

from __future__ import annotations

import functools
import traceback
from pathlib import Path
from typing import Any

import torch

import sharktank_like
from sharktank_like import ops
from sharktank_like.ops.base import RECORDER, check_operands
from sharktank_like.tensors import DTYPES
from sharktank_like.tracing.folding import fold_plain
from sharktank_like.tracing.graph import Input, Node, Ref, Result, Sizes
from sharktank_like.tracing.tracer import TraceError, Tracer
from tank_runtime.errors import CompileError, TankError

from ..kernels.index import Index, Size, product
from ..trace.programs import Function, Program
from .graph import EntryPoint, Value, add_call

_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, sharktank_like.__file__, __file__))


def entry_points_of(program: Program) -> list[EntryPoint]:
    """Returns what `read_entry_points` would find in its MLIR."""
    parameters = {name: Value(t.type.dtype, t.type.shape, name) for name, t in program.model.tensors.items()}
    entries = []
    for name, function in program.entry_points.items():
        try:
            nodes, results = _trace(program, function, sizes := Sizes())
            # Sizes are traced as numbers, so `rows - 1` would pass for a constant. Other numbers show that.
            calls = _calls(nodes)
            doubt = any(
                isinstance(op, ops.PlainTorch) or any(sizes.factors(n)[1] for n in ints) for op, ints in calls
            )
            if doubt and calls != _calls(_trace(program, function, Sizes(2**19 + 2**18))[0]):
                raise TraceError("it computes with the number of rows, other than as a multiple in a size")
        except TankError:
            raise
        except Exception as error:
            raise _failure(program.model.config.architecture, error) from error
        entries.append(_entry_point(name, function, nodes, results, sizes, parameters))
    return entries


def _trace(program: Program, function: Function, sizes: Sizes) -> tuple[list[Node], list[Ref]]:
    tracer = Tracer(sizes)

    @functools.cache
    def parameter(name: str) -> torch.Tensor:
        kind = program.model.tensors[name].type
        return tracer.input(name, kind.shape, DTYPES[kind.dtype], is_parameter=True)

    def record(op: ops.Op, arguments: list[Any]) -> Any:
        if op in program.passes:
            return program.passes[op].body(model, *arguments)
        given, outputs = dict(zip(op.inputs(), arguments, strict=False)), op.outputs()
        dims = check_operands(op, given)
        types = [Result(kind.sizes(dims), DTYPES[kind.dtype]) for kind in outputs.values()]
        made = tracer.call(op, arguments, types, has_effects=not given.keys().isdisjoint(outputs))
        results = [given.get(name, tensor) for name, tensor in zip(outputs, made, strict=True)]
        return results[0] if len(results) == 1 else tuple(results)

    model = program.model.with_parameters(parameter)
    arguments: list[Any] = [
        tracer.input(name, kind.sizes(sizes), DTYPES[kind.dtype])  # type: ignore[arg-type]
        for name, kind in function.types.items()
    ]
    for node in tracer.nodes:
        node.has_effects = True  # Plain torch may need an argument for its size alone.
    arguments += [Index(f"%arg{i}") for i, _ in enumerate(function.scalars, len(arguments))]
    token = RECORDER.set(record)
    try:
        with torch.no_grad(), tracer:
            returned = function.body(model, *arguments)
    finally:
        RECORDER.reset(token)
    results = [tracer.ref(each) for each in (returned if isinstance(returned, tuple) else [returned])]
    return fold_plain(tracer.nodes, results, sizes)


def _calls(nodes: list[Node]) -> list[tuple[Any, list[int]]]:
    return [(node.target, [item for item in node.args if isinstance(item, int)]) for node in nodes]


def _entry_point(
    name: str,
    function: Function,
    nodes: list[Node],
    results: list[Ref],
    sizes: Sizes,
    stored: dict[str, Value],
) -> EntryPoint:
    entry, axes = EntryPoint(name), dict[str, Size]()
    given = {
        key: entry.add_tensor(t.dtype, t.shape, key in function.updates) for key, t in function.types.items()
    }
    for _ in function.scalars:
        entry.add_scalar()
    for key, kind in function.types.items():
        pairs = zip(kind.shape, given[key].shape, strict=True)
        axes = {dim.name: size for dim, size in pairs if not isinstance(dim, int)} | axes

    def size_of(number: int) -> Size:
        factor, names = sizes.factors(number)
        return product((factor, *(axes[each] for each in names)))

    def operand(item: Any) -> Any:
        return values[item.node][item.position] if isinstance(item, Ref) else item

    values: dict[Node, list[Value]] = {}
    for node in nodes:
        if isinstance(source := node.target, Input):
            values[node] = [(stored if source.is_parameter else given)[source.name]]
        else:
            values[node] = add_call(node.target, [operand(item) for item in node.args], entry.calls)
    for ref in results:
        value, is_view = operand(ref), ref != ref.node.result(ref.position)
        entry.results.append((value, tuple(map(size_of, ref.shape)) if is_view else value.shape))
    return entry


def _failure(architecture: str, error: Exception) -> CompileError:
    """Names the innermost line that is neither torch's nor tank's."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_LIBRARIES)]
    frames = [frame for frame in frames if "tank_export" not in Path(frame.filename).parts]
    where = f", {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
    cause = str(error) if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"
    return CompileError(f"Cannot trace {architecture}{where}: {cause.splitlines()[0].rstrip('.')}.")
