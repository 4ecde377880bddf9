"""Writes the functions of one entry point, which call those of its ops."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import msgspec

from sharktank_like.ops import Op
from sharktank_like.tensors import Dim, TensorType, bind_dims

from ..kernels.index import Index, Size, larger, smaller
from ..kernels.recorder import Backend, Buffer
from ..templates import quoted, render
from .body import Arguments, Body, placed
from .graph import ELEMENT_TYPES, Call, EntryPoint, Value
from .memory import Place, ScratchCounter, byte_size, place_intermediates
from .parameters import Parameters, buffer_of
from .sections import DIVIDED, Division, state_key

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
    entry: EntryPoint, backend: Backend, parameters: Parameters, ops: Mapping[Op, str]
) -> str:
    outer = {f"arg{i}": value for i, value in enumerate(entry.arguments) if isinstance(value, Value)}
    outer |= {f"result{i}": value for i, (value, _) in enumerate(entry.results)}
    places = parameters.places | _as_arguments(outer)
    intermediates, scratch_at = place_intermediates(entry, set(places))
    places |= intermediates

    sizing, prepare = Body(), Body()
    if backend.copies_parameters and parameters.places:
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
    recorded = {"%commands": "!hal.command_buffer", "%workspace": "!hal.buffer"} | placed(outer)
    record, by_layer = Body(), ""
    if entry.name in DIVIDED:
        by_layer = _record_layers(entry, record, recorded, sizes, places, scratch_at, parameters, ops)
    else:
        for call in entry.calls:
            _record_call(record, call, places, scratch_at, ops)
    return by_layer + render(
        __file__,
        "entry_point.mlir",
        name=entry.name,
        given=Arguments(given),
        sizes=Arguments(sizes),
        recorded=Arguments(recorded | sizes),
        views=Arguments({f"%view{i}": _VIEW for i in range(len(entry.results))}),
        workspace=sizing.index(scratch_at + _scratch_bytes(entry.calls, backend)),
        sizing=sizing,
        record=record,
        prepare=prepare,
    )


def _as_arguments(values: Mapping[str, Value]) -> dict[Value, Place]:
    return {value: Place(f"%{name}", Index(f"%{name}_at")) for name, value in values.items()}


def _record_call(
    body: Body, call: Call, places: Mapping[Value, Place], scratch_at: Size, ops: Mapping[Op, str]
) -> None:
    arguments, types = ["%commands", "%workspace", body.index(scratch_at)], ["!hal.buffer", "index"]
    for place in (places[call.operands[name]] for name in tensors_of(call.op)):
        arguments += [buffer_of(body, place), body.index(place.offset)]
        types += ["!hal.buffer", "index"]
    for integer in _integers(call):
        arguments.append(body.index(integer))
        types.append("index")
    body.line(
        f"util.call @{ops[call.op]}({', '.join(arguments)}) : (!hal.command_buffer, {', '.join(types)}) -> ()"
    )


def _record_layers(
    entry: EntryPoint, record: Body, buffers: Mapping[str, str], sizes: Mapping[str, str],
    places: Mapping[Value, Place], scratch_at: Size, parameters: Parameters, ops: Mapping[Op, str],
) -> str:  # fmt: skip
    """Returns the function that records a range of layers, and has `record` call it for all of them."""
    division, body = Division(entry), Body()
    extra = {f"carried{i}": value for i, value in enumerate(division.extra)}
    states = {key: Index(f"%state{i}") for i, key in enumerate(division.states)}
    own_places = {**places, **_as_arguments(extra)}
    for layer, calls in enumerate(division.calls):
        with body.if_positive(smaller(layer + 1 - Index("%first"), Index("%end") - layer)):
            for call in calls:
                state = {"layer": states[key]} if (key := state_key(call)) else {}
                _record_call(body, Call(call.op, call.operands | state), own_places, scratch_at, ops)
    integers = dict.fromkeys(["%first", "%end", *(state.name for state in states.values())], "index")
    arguments = Arguments({**buffers, **placed(extra), **sizes, **integers})
    carried = (name for v in extra.values() for name in (places[v].buffer, record.index(places[v].offset)))
    whole = record.indices([0, len(division.calls), *(key[-1] for key in states)])
    given = ", ".join([*buffers, *carried, *sizes, whole])
    record.line(f"util.call @{entry.name}.record_layers({given}) : ({arguments.types}) -> ()")
    sections = quoted(msgspec.json.encode(division.sections(parameters.segments)).decode())
    return render(__file__, "layers.mlir", name=entry.name, arguments=arguments, sections=sections, body=body)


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
