"""Gives an op that has no kernel the kernels that IREE generates from its portable body.

IREE compiles the op alone, as far as HAL code. `replaying.py` turns that into a plan like any other, so the
op joins our kernels in the same command buffer and the same workspace, and is recorded once with them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from iree.compiler import ir

from sharktank_like.ops import Op
from sharktank_like.progress import progress
from tank_runtime.errors import CompileError
from tank_runtime.machine.hardware import cpu_count

from ..disk.scratch import scratch_folder
from ..kernels.recorder import Backend, Executable, Kernel, Recorder
from ..templates import render
from ..trace.bodies import body_of
from .replaying import Replay

#: This runs `iree-compile` for the target: from a file, to a file, with more flags.
Compile = Callable[[Path, Path, Sequence[str]], None]
_TORCH = "--iree-input-type=torch"
_FLAGS = (
    "--compile-to=hal",
    "--iree-opt-strip-assertions",
    # The commands must be recorded in the function itself.
    "--iree-hal-indirect-command-buffers=false",
    "--iree-hal-memoization=false",
    f"--iree-flow-inline-constants-max-byte-length={2**20}",
)


class WithGenerated(Backend):
    """A backend that also plans those of `ops` that it has no kernels for."""

    def __init__(self, backend: Backend, ops: Iterable[Op], compile: Compile) -> None:
        self.hal_target, self.copies_parameters = backend.hal_target, backend.copies_parameters
        self.compile_from, self._backend = backend.compile_from, backend
        self._replays: dict[Op, Replay] = {}
        if missing := [op for op in dict.fromkeys(ops) if not backend.has_kernels(op)]:
            # Tracing needs Python, so it stays in this thread while the others wait for IREE.
            with (
                ThreadPoolExecutor(cpu_count()) as pool,
                progress("Compiling ops", len(missing), "op") as bar,
            ):
                programs = [pool.submit(_compiled, op, _with_entry_point(op), compile) for op in missing]
                for i, (op, program) in enumerate(zip(missing, programs, strict=True)):
                    self._replays[op] = Replay(op, program.result(), f"generated{i}")
                    bar.update()

    def has_kernels(self, op: Op) -> bool:
        return op in self._replays or self._backend.has_kernels(op)

    def plan(self, op: Op, recorder: Recorder, operands: Mapping[str, Any]) -> None:
        if op in self._replays:
            self._replays[op].plan(recorder, operands)
        else:
            self._backend.plan(op, recorder, operands)

    def argument_order(self, source: str, names: Iterable[str]) -> list[str]:
        return self._backend.argument_order(source, names)

    def adjacent(self, op: Op) -> list[list[str]]:
        return [] if op in self._replays else self._backend.adjacent(op)

    def build(self, kernels: Sequence[Kernel], folder: Path) -> tuple[str, dict[Kernel, Executable]]:
        generated = {
            kernel: each for replay in self._replays.values() for kernel, each in replay.built.items()
        }
        own = [kernel for kernel in kernels if kernel not in generated]
        text, built = self._backend.build(own, folder) if own else ("", {})
        return "\n".join(
            [text, *(replay.declarations for replay in self._replays.values())]
        ), built | generated


def _with_entry_point(op: Op) -> str:
    """Returns the op's body, and a function that calls it and writes its results into given buffers."""
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parse(body_of(op))
        (body,) = module.body.operations
        ir.SymbolTable.set_symbol_name(body, "body")
        signature = body.attributes["function_type"].value
        given = dict(zip([*op.inputs(), *op.scalars], map(str, signature.inputs), strict=True))
        results = dict(zip(op.outputs(), map(str, signature.results), strict=True))
        text = module.operation.get_asm()
    entry_point = render(__file__, "generated.mlir", given=given, results=results)
    # The module's constants follow its closing brace.
    end = text.index("\n}")
    return f"{text[:end]}\n{entry_point}{text[end:]}"


def _compiled(op: Op, program: str, compile: Compile) -> str:
    with scratch_folder() as folder, scratch_folder() as output:
        (folder / "op.mlir").write_text(program, encoding="utf-8")
        try:
            if updated := [i for i, name in enumerate(op.inputs()) if name in op.outputs()]:
                compile(folder / "op.mlir", output / "input.mlir", [_TORCH, "--compile-to=input"])
                (folder / "op.mlir").write_text(_in_place(output / "input.mlir", updated), encoding="utf-8")
            compile(
                folder / "op.mlir",
                output / "hal.mlir",
                ["--compile-from=input" if updated else _TORCH, *_FLAGS],
            )
        except CompileError as error:
            raise CompileError(f"IREE cannot compile {op.in_words()}. {error}") from None
        return (output / "hal.mlir").read_text(encoding="utf-8")


def _in_place(program: Path, positions: Sequence[int]) -> str:
    """Lets IREE write into these arguments. Otherwise it would copy the whole cache at each call."""
    module = ir.Module.parse(program.read_bytes(), ir.Context())
    block = ir.SymbolTable(module.operation)["op$async"].regions[0].blocks[0]
    pools = [block.arguments[position] for position in positions]
    for each in block:
        if each.operation.name == "hal.tensor.import" and each.operands[0] in pools:
            each.attributes["consume"] = ir.UnitAttr.get(module.context)
    return module.operation.get_asm()
