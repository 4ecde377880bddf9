"""Writes a language model as HAL code that records our kernels into a command buffer.

Going through IREE's scheduler would give a program that records its commands anew on every call. Here
each entry point `f` also gets `f.record`, which records into the caller's command buffer. The runtime keeps
that buffer and submits it again for each step of the same shape; on CUDA it is one graph launch.
`program.mlir` is the frame of the module and documents these functions.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sharktank_like.ops import Op
from sharktank_like.tensors import Dim, TensorType, bind_dims

from ..kernels.index import Index, Size, larger
from ..kernels.recorder import Backend, Buffer, Executable, Kernel
from ..templates import render
from .body import Body
from .graph import ELEMENT_TYPES, Call, EntryPoint, Value
from .memory import Place, ScratchCounter, byte_size, place_intermediates, place_parameters


def write_program(entries: Sequence[EntryPoint], backend: Backend, folder: Path) -> str:
    """The whole module. The kernels' object files go into `folder`."""
    ops = {
        op: f"tank.op{i}"
        for i, op in enumerate(dict.fromkeys(c.op for entry in entries for c in entry.calls))
    }
    executables, built = backend.build(kernels_of(ops, backend), folder)
    parameters, parameter_bytes = place_parameters(entries, backend)
    return render(
        __file__,
        "program.mlir",
        executables=executables,
        variants=list(dict.fromkeys(executable.symbol.rsplit("::", 1)[0] for executable in built.values())),
        parameters=[(v.parameter, place, byte_size(v.dtype, v.shape)) for v, place in parameters.items()],
        parameter_bytes=parameter_bytes,
        offsets=json.dumps({value.parameter: place.offset for value, place in parameters.items()}),
        ops=[_op_function(op, name, backend, built) for op, name in ops.items()],
        entries=[_entry_functions(entry, backend, parameters, ops) for entry in entries],
    )


def kernels_of(ops: Iterable[Op], backend: Backend) -> list[Kernel]:
    """Every kernel that the ops may launch, whatever their sizes."""
    census = ScratchCounter(backend)
    for op in ops:
        backend.plan(op, census, _formal_operands(op))
    return list(census.kernels)


def _tensors(op: Op) -> dict[str, TensorType]:
    return op.inputs() | op.outputs()


def _dim_names(op: Op) -> list[str]:
    return sorted({size.name for t in op.inputs().values() for size in t.shape if isinstance(size, Dim)})


def _formal_operands(op: Op) -> dict[str, Any]:
    """The op's operands as the arguments of its function."""
    dims = {name: Index(f"%dim_{name}") for name in _dim_names(op)}
    buffers = {
        name: Buffer(Place(f"%{name}", Index(f"%{name}_at")), type_.dtype, type_.sizes(dims))
        for name, type_ in _tensors(op).items()
    }
    return buffers | {name: Index(f"%{name}") for name in op.scalars}


class _CommandRecorder(ScratchCounter):
    """Writes a plan as `hal.command_buffer` ops. Its branches are taken while recording."""

    def __init__(self, backend: Backend, built: Mapping[Kernel, Executable]) -> None:
        super().__init__(backend, Index("%scratch_at"))
        self.built, self.body = built, Body()

    def dispatch(
        self, kernel: Kernel, grid: Sequence[Size], buffers: Sequence[Buffer], scalars: Sequence[Size]
    ) -> None:
        body, built = self.body, self.built[kernel]
        loaded = body.pure(f"util.global.load {built.symbol.split('::')[0]}.loaded : !hal.executable")
        target = f"target({loaded} : !hal.executable)"
        function = body.pure(f"hal.executable.lookup.function {target} function({built.symbol}) : i64")
        values = ", ".join(
            body.i32(size) for size in [*scalars, *[0] * (built.constant_count - len(scalars))]
        )
        bindings = ", ".join(
            f"({b.handle.buffer} : !hal.buffer)"
            f"[{body.indices([b.handle.offset, byte_size(b.dtype, b.shape)])}]"
            for b in buffers
        )
        body.line(
            f"hal.command_buffer.dispatch<%commands : !hal.command_buffer> {target}[{function}] "
            f"workgroups([{body.indices(grid)}]) {f'constants([{values}])' if values else ''} "
            f'bindings([{bindings}]) flags("None")'
        )
        body.line("util.call @tank.barrier(%commands) : (!hal.command_buffer) -> ()")

    def when(self, positive: Size, body: Callable[[], None]) -> None:
        if isinstance(positive, int):
            return super().when(positive, body)
        with self.body.if_positive(positive):
            super().when(positive, body)


def _op_function(op: Op, name: str, backend: Backend, built: Mapping[Kernel, Executable]) -> dict[str, Any]:
    recorder = _CommandRecorder(backend, built)
    backend.plan(op, recorder, _formal_operands(op))
    integers = [f"dim_{dim}" for dim in _dim_names(op)] + list(op.scalars)
    return {
        "name": name,
        "op": op.name,
        "tensors": list(_tensors(op)),
        "integers": integers,
        "body": recorder.body,
    }


def _integers(call: Call) -> tuple[Size, ...]:
    inputs = call.op.inputs()
    dims = bind_dims(inputs, {name: call.operands[name].shape for name in inputs})
    return (*(dims[name] for name in _dim_names(call.op)), *(call.operands[name] for name in call.op.scalars))


def _scratch_bytes(calls: Sequence[Call], backend: Backend) -> Size:
    peaks: dict[Size, None] = {0: None}
    for call in {(call.op, call.operands.get("decode_rows")): call for call in calls}.values():
        counter = ScratchCounter(backend)
        operands = {
            n: Buffer(None, v.dtype, v.shape) if isinstance(v, Value) else v for n, v in call.operands.items()
        }
        backend.plan(call.op, counter, operands)
        peaks[counter.peak] = None
    return functools.reduce(larger, peaks)


def _entry_functions(
    entry: EntryPoint, backend: Backend, parameters: Mapping[Value, Place], ops: Mapping[Op, str]
) -> dict[str, Any]:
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
        for place in (places[call.operands[name]] for name in _tensors(call.op)):
            is_global = place.buffer.startswith("@")
            buffer = (
                record.define(f"util.global.load {place.buffer} : !hal.buffer") if is_global else place.buffer
            )
            arguments += [buffer, record.index(place.offset)]
            types += ["!hal.buffer", "index"]
        for size in _integers(call):
            arguments.append(record.index(size))
            types.append("index")
        record.line(
            f"util.call @{ops[call.op]}({', '.join(arguments)}) "
            f": (!hal.command_buffer, {', '.join(types)}) -> ()"
        )

    sizing, shapes = Body(), Body()
    workspace = sizing.index(scratch_at + _scratch_bytes(entry.calls, backend))
    results = [
        {
            "element": ELEMENT_TYPES[value.dtype],
            "shape": shapes.indices(shape),
            "bytes": shapes.index(byte_size(value.dtype, shape)),
        }
        for value, shape in entry.results
    ]
    return {
        "name": entry.name,
        "arguments": [_argument(i, value, entry.mutable[i]) for i, value in enumerate(entry.arguments)],
        "results": results,
        "record": record,
        "sizing": sizing,
        "workspace": workspace,
        "shapes": shapes,
    }


def _argument(position: int, value: Value | Index, mutable: bool) -> dict[str, Any]:
    name = f"arg{position}"
    if not isinstance(value, Value):
        return {"name": name, "tensor": False, "integers": [name]}
    # NumPy has no bf16 or fp8, so the cache may have any element type. Each dispatch checks its length.
    own_type = f"hal.buffer_view.element_type<%{name}_in : !hal.buffer_view> : i32"
    return {
        "name": name,
        "tensor": True,
        "integers": [f"{name}_{axis}" for axis in range(len(value.shape))],
        "sizes": [size if isinstance(size, int) else None for size in value.shape],
        "element": own_type if mutable else f"hal.element_type<{ELEMENT_TYPES[value.dtype]}> : i32",
    }
