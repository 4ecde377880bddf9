"""Compiles `model.mlir` to a VMFB, with the target's tuned kernels where it has them."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from sharktank_like.progress import progress
from tank_runtime.bundle.manifest import Compiled
from tank_runtime.errors import CompileError

from .disk import kernel_cache
from .disk.scratch import check_disk_errors, scratch_folder
from .kernels import backend_for
from .kernels.cpu import arch
from .kernels.recorder import Backend
from .lowering.direct import entry_points_of
from .lowering.generated import WithGenerated
from .lowering.graph import EntryPoint, read_entry_points
from .lowering.hal import write_program
from .lowering.narrowing import narrowed
from .portable.program import export_again
from .targets import Target
from .trace.programs import Program

#: `iree-compile` has this many phases, from "input" to "vm".
_PHASES = 12


def compile_program(mlir: Path, vmfb: Path, target: Target, tuned: bool = True) -> Compiled:
    """Needs no GPU and no weights. With `tuned` off, IREE compiles the portable bodies."""
    backend = backend_for(target) if tuned else None
    if backend:
        compile_entry_points(read_entry_points(parse(mlir).operation), backend, target, vmfb)
    else:
        _compile_portable(mlir, target, vmfb)
    return describe_build(target, tuned=backend is not None)


def compile_directly(program: Program, vmfb: Path, target: Target) -> Compiled:
    """Writes the same VMFB as from the program's MLIR, for a target that has kernels."""
    backend = backend_for(target)
    assert backend
    compile_entry_points(entry_points_of(program), backend, target, vmfb)
    return describe_build(target, tuned=True)


def compile_entry_points(entries: Sequence[EntryPoint], backend: Backend, target: Target, vmfb: Path) -> None:
    def compile_op(source: Path, output: Path, flags: Sequence[str]) -> None:
        run_compiler(source, output, [*target_flags(target), *flags])

    backend = WithGenerated(backend, (call.op for entry in entries for call in entry.calls), compile_op)
    with scratch_folder() as folder:
        lowered = folder / "lowered.mlir"
        entries = [narrowed(entry, backend.has_kernels) for entry in entries]
        lowered.write_text(write_program(entries, backend, folder), encoding="utf-8")
        run_compiler(lowered, vmfb, [*target_flags(target), f"--compile-from={backend.compile_from}"])


def compile_to_bytes(entries: Sequence[EntryPoint], backend: Backend, target: Target) -> bytes:
    """Returns the VMFB of entry points that belong to no bundle, such as those of a check."""
    with scratch_folder() as folder:
        compile_entry_points(entries, backend, target, folder / "program.vmfb")
        return (folder / "program.vmfb").read_bytes()


def _compile_portable(mlir: Path, target: Target, vmfb: Path) -> None:
    """The bodies in an earlier release's file may be wrong or copy the cache, so every op gets today's."""
    with scratch_folder() as folder:
        export_again(read_entry_points(parse(mlir).operation), folder / mlir.name)
        run_compiler(folder / mlir.name, vmfb, target_flags(target))


def describe_build(target: Target, tuned: bool) -> Compiled:
    if level := target.cpu_level:
        return Compiled(target.name, target.driver, tuned, level.architecture, level.features)
    if not tuned:
        return Compiled(target.name, target.driver, tuned)
    from .kernels.gpu.objects import oldest_cuda

    return Compiled(target.name, target.driver, tuned, cuda_version=oldest_cuda(target))


def parse(mlir: Path) -> ir.Module:
    try:
        return ir.Module.parse(mlir.read_bytes(), ir.Context())
    except ir.MLIRError as error:
        raise CompileError(f"{mlir} is not a valid program: {_first_error(str(error))}") from None


def target_flags(target: Target) -> list[str]:
    # Hoisting would keep a widened copy of every weight beside the original.
    flags = ["--iree-opt-const-expr-hoisting=false", "--iree-opt-const-eval=false"]
    flags += [flag.format(target=target.name) for flag in target.runs_on.compiler_flags]
    return [*flags, *arch.iree_flags(level)] if (level := target.cpu_level) else flags


def run_compiler(source: Path, output: Path, flags: Sequence[str]) -> None:
    """Writes `output` from the kernel cache, or else runs `iree-compile` in the folder of `source`.

    The program may name any file beside it, so all of them count towards its key.
    """
    files = sorted(path for path in source.parent.iterdir() if path.is_file())
    key = [source.name, *flags, *(part for file in files for part in (file.name, file.read_bytes()))]
    output.write_bytes(kernel_cache.cached(key, lambda: _run_compiler(source, output, flags)))


def _run_compiler(source: Path, output: Path, flags: Sequence[str]) -> bytes:
    """If it fails, keeps the folder of `source` as a reproducer."""
    command = [find_tool("iree-compile"), source.name, *flags, "-o"]
    with _phases_shown(flags) as more_flags:
        whole = [*command, output.absolute(), *more_flags]
        done = subprocess.run(whole, cwd=source.parent, capture_output=True, check=False)
    if done.returncode == 0:
        return output.read_bytes()
    check_disk_errors(done.stderr)
    kept = Path(tempfile.mkdtemp(prefix="tank-reproducer-"))
    shutil.copytree(source.parent, kept, dirs_exist_ok=True)
    (kept / "errors.txt").write_bytes(done.stderr)
    script = f'#!/bin/sh\ncd "$(dirname "$0")"\n{shlex.join([*command, "output"])}\n'
    (kept / "reproduce.sh").write_text(script, encoding="utf-8")
    error = _first_error(done.stderr.decode(errors="replace")) or f"exit status {done.returncode}"
    raise CompileError(f"iree-compile failed: {error}\nTo see it again: sh {kept / 'reproduce.sh'}")


@contextlib.contextmanager
def _phases_shown(flags: Sequence[str]) -> Iterator[list[str]]:
    """Yields the flags for a progress bar. IREE reports nothing, but can write a file after each phase."""
    if any(flag.startswith(("--compile-from", "--compile-to")) for flag in flags):
        yield []  # These runs are short.
        return
    with (
        scratch_folder() as folder,
        progress("Compiling with IREE", _PHASES, "phase", lambda: len(os.listdir(folder))),
    ):
        yield [f"--dump-compilation-phases-to={folder}"]


def _first_error(log: str) -> str:
    lines = log.strip().splitlines() or [""]
    return next((line for line in lines if "error:" in line), lines[0])[:300]
