"""Writes the functions of one entry point, which call those of its ops."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from sharktank_like.ops import Op
from sharktank_like.tensors import Dim, TensorType, bind_dims

from ..kernels.index import Index, Size, larger
from ..kernels.recorder import Backend, Buffer
from ..templates import render
from .body import Arguments, Body, placed
from .graph import ELEMENT_TYPES, Call, EntryPoint, Value
from .memory import Place, ScratchCounter, byte_size, place_intermediates

_VIEW = "!hal.buffer_view"


def tensors_of(op: Op) -> dict[str, TensorType]:
    return op.inputs() | op.outputs()


def dim_names(op: Op) -> list[str]:
    return sorted({size.name for t in op.inputs().values() for size in t.shape if isinstance(size, Dim)})


def _integers(call: Call) -> tuple[Size, ...]:
    inputs = call.op.inputs()
    dims = bind_dims(inputs, {name: call.operands[name].shape for name in inputs})
    return (*(dims[name] for name in dim_names(call.op)), *(call.operands[name] for name in call.op.scalars))


def _scratch_bytes(calls: Sequence[Call], backend: Backend) -> Size:
    peaks: dict[Size, None] = {0: None}
    for call in {(call.op, _integers(call)): call for call in calls}.values():
        counter = ScratchCounter(backend)
        operands = {
            n: Buffer(None, v.dtype, v.shape) if isinstance(v, Value) else v for n, v in call.operands.items()
        }
        backend.plan(call.op, counter, operands)
        peaks[counter.peak] = None
    return functools.reduce(larger, peaks)


def entry_functions(
    entry: EntryPoint, backend: Backend, parameters: Mapping[Value, Place], ops: Mapping[Op, str]
) -> str:
    outer = {f"arg{i}": value for i, value in enumerate(entry.arguments) if isinstance(value, Value)}
    outer |= {f"result{i}": value for i, (value, _) in enumerate(entry.results)}
    places = dict(parameters) | {
        value: Place(f"%{name}", Index(f"%{name}_at")) for name, value in outer.items()
    }
    intermediates, scratch_at = place_intermediates(entry, set(places))
    places |= intermediates

    record = Body()
    for call in entry.calls:
        arguments, types = ["%commands", "%workspace", record.index(scratch_at)], ["!hal.buffer", "index"]
        for place in (places[call.operands[name]] for name in tensors_of(call.op)):
            is_global = place.buffer.startswith("@")
            buffer = (
                record.define(f"util.global.load {place.buffer} : !hal.buffer") if is_global else place.buffer
            )
            arguments += [buffer, record.index(place.offset)]
            types += ["!hal.buffer", "index"]
        for integer in _integers(call):
            arguments.append(record.index(integer))
            types.append("index")
        record.line(
            f"util.call @{ops[call.op]}({', '.join(arguments)}) "
            f": (!hal.command_buffer, {', '.join(types)}) -> ()"
        )

    sizing, prepare = Body(), Body()
    if backend.copies_parameters and parameters:
        prepare.line("util.call @tank.fill() : () -> ()")
    sizes = {
        size: "index"
        for i, value in enumerate(entry.arguments)
        for size in _unpack_argument(prepare, i, value, entry.mutable[i])
    }
    for i, (value, shape) in enumerate(entry.results):
        size, element = prepare.index(byte_size(value.dtype, shape)), _element(prepare, value)
        prepare.line(f"%result{i} = util.call @allocate({size}) : (index) -> !hal.buffer")
        prepare.line(
            f"%view{i} = hal.buffer_view.create buffer(%result{i} : !hal.buffer)[{prepare.index(0)}, {size}] "
            f"shape([{prepare.indices(shape)}]) type({element}) encoding(%dense) : {_VIEW}"
        )
    for name in outer:
        prepare.line(f"%{name}_at = arith.constant 0 : index")
    given = {f"%arg{i}_in": _VIEW if isinstance(v, Value) else "i64" for i, v in enumerate(entry.arguments)}
    return render(
        __file__,
        "entry_point.mlir",
        name=entry.name,
        given=Arguments(given),
        sizes=Arguments(sizes),
        recorded=Arguments(
            {"%commands": "!hal.command_buffer", "%workspace": "!hal.buffer"} | placed(outer) | sizes
        ),
        views=Arguments({f"%view{i}": _VIEW for i in range(len(entry.results))}),
        workspace=sizing.index(scratch_at + _scratch_bytes(entry.calls, backend)),
        sizing=sizing,
        record=record,
        prepare=prepare,
    )


def _unpack_argument(body: Body, position: int, value: Value | Index, mutable: bool) -> list[str]:
    """Checks a public argument, and gives it the name that `record` takes. Returns the names of its sizes."""
    name, view = f"%arg{position}", f"<%arg{position}_in : {_VIEW}>"
    if not isinstance(value, Value):
        body.line(f"{name} = arith.index_cast {name}_in : i64 to index")
        return [name]
    sizes = [f"{name}_{axis}" for axis in range(len(value.shape))]
    for axis, size in enumerate(value.shape):
        source = f"arith.constant {size}" if isinstance(size, int) else f"hal.buffer_view.dim{view}[{axis}]"
        body.line(f"{sizes[axis]} = {source} : index")
    # NumPy has no bf16 or fp8, so a pool may have any element type. Each dispatch checks its length.
    element = body.define(f"hal.buffer_view.element_type{view} : i32") if mutable else _element(body, value)
    checks = f"shape([{', '.join(sizes)}]) type({element}) encoding(%dense)"
    body.line(f'hal.buffer_view.assert{view} message("input{position}") {checks}')
    body.line(f"{name} = hal.buffer_view.buffer{view} : !hal.buffer")
    return sizes


def _element(body: Body, value: Value) -> str:
    return body.pure(f"hal.element_type<{ELEMENT_TYPES[value.dtype]}> : i32")
