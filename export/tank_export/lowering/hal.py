"""Writes a language model as HAL code that records our kernels into a command buffer.

Going through IREE's scheduler would give a program that records its commands anew on every call. Here
each entry point `f` also gets `f.record`, which records into the caller's command buffer. The runtime keeps
that buffer and submits it again for each step of the same shape; on CUDA it is one graph launch.
`program.mlir` is the frame of the module, and `entry_point.mlir` documents these functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sharktank_like.ops import Op

from ..kernels.index import Index, Size
from ..kernels.recorder import Backend, Buffer, Executable, Kernel
from ..templates import render
from .body import Arguments, Body, placed
from .entry_points import dim_names, entry_functions, tensors_of
from .graph import EntryPoint
from .memory import Place, ScratchCounter, byte_size
from .parameters import Parameters


def write_program(entries: Sequence[EntryPoint], backend: Backend, folder: Path) -> str:
    """The whole module. The kernels' object files go into `folder`."""
    ops = {
        op: f"tank.op{i}"
        for i, op in enumerate(dict.fromkeys(c.op for entry in entries for c in entry.calls))
    }
    executables, built = backend.build(kernels_of(ops, backend), folder)
    parameters = Parameters(entries, backend)
    variants = {
        symbol.split("::")[0]: symbol.rsplit("::", 1)[0] for symbol in (e.symbol for e in built.values())
    }
    loading = Body()
    for name, variant in variants.items():
        device = "device(%device : !hal.device) affinity(%any)"
        loaded = loading.define(f"hal.executable.create {device} target({variant}) : !hal.executable")
        loading.line(f"util.global.store {loaded}, {name}.loaded : !hal.executable")
    return render(
        __file__,
        "program.mlir",
        executables=executables,
        globals="\n".join(f"util.global private {name}.loaded : !hal.executable" for name in variants),
        load_executables=loading,
        parameters=parameters.declarations(),
        ops="\n\n".join(_op_function(op, name, backend, built) for op, name in ops.items()),
        entries="\n".join(entry_functions(entry, backend, parameters, ops) for entry in entries),
    )


def kernels_of(ops: Iterable[Op], backend: Backend) -> list[Kernel]:
    """Every kernel that the ops may launch, whatever their sizes."""
    census = ScratchCounter(backend)
    for op in ops:
        backend.plan(op, census, _formal_operands(op))
    return list(census.kernels)


def _formal_operands(op: Op) -> dict[str, Any]:
    """The op's operands as the arguments of its function."""
    dims = {name: Index(f"%dim_{name}") for name in dim_names(op)}
    buffers = {
        name: Buffer(Place(f"%{name}", Index(f"%{name}_at")), type_.dtype, type_.sizes(dims))
        for name, type_ in tensors_of(op).items()
    }
    return buffers | {name: Index(f"%{name}") for name in op.scalars}


class _CommandRecorder(ScratchCounter):
    """Writes a plan as `hal.command_buffer` ops. Its branches are taken while recording."""

    def __init__(self, backend: Backend, built: Mapping[Kernel, Executable]) -> None:
        super().__init__(backend, Index("%scratch_at"))
        self.built, self.body = built, Body()

    def workers(self) -> Size:
        return Index(self.body.pure("util.global.load @workers : index"))

    def dispatch(
        self, kernel: Kernel, grid: Sequence[Size], buffers: Sequence[Buffer], scalars: Sequence[Size]
    ) -> None:
        body, built = self.body, self.built[kernel]
        loaded = body.pure(f"util.global.load {built.symbol.split('::')[0]}.loaded : !hal.executable")
        target = f"target({loaded} : !hal.executable)"
        function = body.pure(f"hal.executable.lookup.function {target} function({built.symbol}) : i64")
        values = ", ".join(map(body.i32, built.constants(scalars)))
        bindings = ", ".join(
            f"({self._buffer(b)} : !hal.buffer)"
            f"[{body.indices([b.handle.offset, byte_size(b.dtype, b.shape)])}]"
            for b in buffers
        )
        body.line(
            f"hal.command_buffer.dispatch<%commands : !hal.command_buffer> {target}[{function}] "
            f"workgroups([{body.indices(grid)}]) {f'constants([{values}])' if values else ''} "
            f'bindings([{bindings}]) flags("None")'
        )
        body.line("util.call @tank.barrier(%commands) : (!hal.command_buffer) -> ()")

    def copy(self, source: Buffer, target: Buffer) -> None:
        self._transfer(
            "copy_buffer",
            f"source{self._at(source)}] target{self._at(target)}] length({self._bytes(target)})",
        )

    def fill(self, target: Buffer, pattern: Size, bits: int) -> None:
        value = self.body.pure(f"arith.index_cast {self.body.index(pattern)} : index to i{bits}")
        self._transfer(
            "fill_buffer", f"target{self._at(target)}, {self._bytes(target)}] pattern({value} : i{bits})"
        )

    def _buffer(self, buffer: Buffer) -> str:
        name = buffer.handle.buffer
        return self.body.pure(f"util.global.load {name} : !hal.buffer") if name.startswith("@") else name

    def _at(self, buffer: Buffer) -> str:
        return f"({self._buffer(buffer)} : !hal.buffer)[{self.body.index(buffer.handle.offset)}"

    def _bytes(self, buffer: Buffer) -> str:
        return self.body.index(byte_size(buffer.dtype, buffer.shape))

    def _transfer(self, command: str, operands: str) -> None:
        self.body.line(
            f'hal.command_buffer.{command}<%commands : !hal.command_buffer> {operands} flags("None")'
        )
        self.body.line("util.call @tank.barrier(%commands) : (!hal.command_buffer) -> ()")

    def when(self, positive: Size, body: Callable[[], None]) -> None:
        if isinstance(positive, int):
            return super().when(positive, body)
        with self.body.if_positive(positive):
            super().when(positive, body)


def _op_function(op: Op, name: str, backend: Backend, built: Mapping[Kernel, Executable]) -> str:
    recorder = _CommandRecorder(backend, built)
    backend.plan(op, recorder, _formal_operands(op))
    first = {"%commands": "!hal.command_buffer", "%workspace": "!hal.buffer", "%scratch_at": "index"}
    sizes = [f"%dim_{dim}" for dim in dim_names(op)] + [f"%{scalar}" for scalar in op.scalars]
    arguments = Arguments(first | placed(tensors_of(op)) | dict.fromkeys(sizes, "index"))
    return (
        f"// {op.name}\nutil.func public @{name}({arguments.typed}) "
        f"attributes {{inlining_policy = #util.inline.never}} {{\n{recorder.body}\n  util.return\n}}"
    )
