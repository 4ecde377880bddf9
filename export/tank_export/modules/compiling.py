"""Compiles a module's `model.mlir`: our kernels for its ops, and IREE's for the rest."""

from __future__ import annotations

from pathlib import Path

from tank_runtime.bundle.manifest import Compiled
from tank_runtime.errors import CompileError

from ..compiler import describe_build, parse, run_compiler, target_flags
from ..disk.scratch import scratch_folder
from ..kernels import backend_for
from ..lowering.flow import dispatch_ops
from ..targets import Target
from ..trace.views import lower_views
from .sites import named_ops


def compile_module(mlir: Path, vmfb: Path, target: Target, tuned: bool = True) -> Compiled:
    """With `tuned` off, IREE compiles the portable bodies."""
    backend, module, flags = backend_for(target) if tuned else None, parse(mlir), target_flags(target)
    if target.runs_on.is_gpu:
        # Otherwise results are host-visible, which on CUDA is managed memory.
        flags.append("--iree-stream-resource-memory-model=discrete")
    with scratch_folder() as folder:
        lowered = folder / "lowered.mlir"
        if backend and dispatch_ops(module, backend, folder):
            # Linking would make our executable and IREE's two variants of one, of which only one is loaded.
            flags.append("--iree-hal-link-executables=false")
        for function in (op for op in module.body if op.operation.name == "func.func"):
            lower_views(function)
        lowered.write_text(text := module.operation.get_asm(enable_debug_info=True), encoding="utf-8")
        try:
            run_compiler(lowered, vmfb, [*flags, "--iree-input-type=torch"])
        except CompileError as error:
            if named_ops(str(error)):
                raise
            raise CompileError(f"{error}\nThe cause is among these ops: {named_ops(text)}.") from None
    return describe_build(target, tuned=backend is not None)
