"""Compiles the Triton kernels, with no GPU, and wraps them as IREE executables."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import triton
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource

from sharktank_like.ops import Experts, Linear, Op
from sharktank_like.tensors import FP8
from tank_runtime.errors import CompileError

from ...targets import Target
from ...templates import render
from ..parallel import compile_each
from ..recorder import Backend, Executable, Function, Kernel, Operands, Recorder
from .decoders import tables
from .objects import argument_sizes, code_object, in_clusters, object_kind, triton_options, triton_target
from .plans import PLANS
from .tiles import Tiles

_TYPES = {"f32": "fp32", "f16": "fp16", "fp8_fn": "fp8e4nv", "fp8_fnuz": "fp8e4b8"}


class _Source(ASTSource):
    """Parses on one thread at a time: Python 3.11's `ast.parse` fails if another thread enters it."""

    _parsing = threading.RLock()

    def hash(self) -> str:
        with self._parsing:
            return super().hash()

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._parsing:
            return super().make_ir(*args, **kwargs)


class _GluonSource(_Source, GluonASTSource):
    pass


def triton_function(source: str) -> Any:
    module, name = source.rsplit(".", 1)
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def _constant(value: Any) -> Any:
    """Triton takes a tuple's items for constants only if each is marked. Its interpreter needs None bare."""
    if not isinstance(value, tuple):
        return triton_function(value) if isinstance(value, Function) else value
    return getattr(type(value), "_make", tuple)(
        None if item is None else triton.language.constexpr(item) for item in value
    )


def split_constants(kernel: Kernel) -> tuple[dict[str, Any], dict[str, int]]:
    """The kernel's `constexpr` arguments, with None for absent buffers, and its launch options."""
    constants = {name: _constant(value) for name, value in kernel.constants}
    options = {"num_warps": constants.pop("WARPS", 4), "num_stages": constants.pop("STAGES", 2)}
    constants.pop("CLUSTER", None)
    given = {*dict(kernel.buffers), *kernel.scalars}
    names = triton_function(kernel.source).arg_names
    return {name: constants.get(name) for name in names if name not in given} | constants, options


class GpuBackend(Backend):
    copies_parameters = True
    compile_from = "executable-targets"

    def __init__(self, target: Target, tiles: Tiles | None = None) -> None:
        self.target, self.tiles = target, tiles or Tiles(target)
        self.compile_kernel = functools.cache(self._compile_kernel)
        kind = '"{}", "{}"'.format(*target.runs_on.executable_target)
        self.hal_target = f"#hal.executable.target<{kind}>"

    def has_kernels(self, op: Op) -> bool:
        return type(op) in PLANS

    def plan(self, op: Op, recorder: Recorder, operands: Mapping[str, Any]) -> None:
        PLANS[type(op)](op, recorder, Operands(op, operands), self.tiles)

    def argument_order(self, source: str, names: Iterable[str]) -> list[str]:
        return sorted(
            (name for name in names if not name.isupper()), key=triton_function(source).arg_names.index
        )

    def adjacent(self, op: Op) -> list[list[str]]:
        if isinstance(op, Experts) and op.joint and len(op.stacks) > 2:
            kinds = (kind for kind in ("weight", "scale", "bias") if f"up_{kind}" in op.inputs())
            return [[f"gate_{kind}", f"up_{kind}"] for kind in kinds]
        if not isinstance(op, Linear):
            return []
        matrices, inputs = range(len(op.out_features)), op.inputs()
        return [
            [f"{kind}{i}" for i in matrices] for kind in ("weight", "scale", "bias") if f"{kind}0" in inputs
        ]

    def pointee(self, dtype: str) -> str:
        """The dtype as the kernels see it."""
        return "u8" if dtype in FP8 and not self.target.fp8_units else dtype

    def _compile_kernel(self, kernel: Kernel) -> CompiledKernel:
        if storage := getattr(dict(kernel.constants).get("D"), "storage", None):
            with tables.library(storage) as libraries:
                return self._compile_with(kernel, extern_libs=libraries)
        return self._compile_with(kernel)

    def _compile_with(self, kernel: Kernel, **more_options: Any) -> CompiledKernel:
        function, (constants, options) = triton_function(kernel.source), split_constants(kernel)
        types = {name: f"*{_TYPES.get(self.pointee(d), self.pointee(d))}" for name, d in kernel.buffers}
        types |= dict.fromkeys(kernel.scalars, "i32")
        signature = {name: types.get(name, "constexpr") for name in function.arg_names}
        aligned = {(function.arg_names.index(name),): [["tt.divisibility", 16]] for name, _ in kernel.buffers}
        name, gpu = self.target.name, triton_target(self.target)
        options |= triton_options(self.target) | more_options
        source = _GluonSource if function.is_gluon() else _Source
        while True:
            try:
                compiled = triton.compile(source(function, signature, constants, aligned), gpu, options)
            except RuntimeError as error:
                raise CompileError(f"Triton cannot compile {kernel.source} for {name}: {error}") from error
            if compiled.metadata.shared <= self.target.shared_memory:
                cluster = dict(kernel.constants).get("CLUSTER")
                return in_clusters(compiled, cluster) if cluster else compiled
            if options["num_stages"] == 1:
                raise CompileError(
                    f"For this shape, {kernel.source} needs {compiled.metadata.shared} bytes of shared "
                    f"memory (LDS), and {name} has {self.target.shared_memory}."
                )
            options["num_stages"] -= 1

    def build(self, kernels: Sequence[Kernel], folder: Path) -> tuple[str, dict[Kernel, Executable]]:
        compiled = compile_each(self.compile_kernel, kernels)
        exports, built = [], {}
        for i, (kernel, result) in enumerate(zip(kernels, compiled, strict=True)):
            path = folder / f"kernel{i}.{object_kind(self.target)}"
            path.write_bytes(code_object(result, self.target))
            # Triton appends scratch pointers that our kernels never use. Spare constants stand in for them.
            count = len(argument_sizes(result)) - len(kernel.buffers)
            built[kernel] = Executable(f"@kernel{i}::@gpu::@{result.metadata.name}", count)
            threads = result.metadata.num_warps * self.target.wave_size
            exports.append({"kernel": kernel, "path": path.name, "constants": count, "threads": threads})
            exports[-1] |= {"name": result.metadata.name, "shared": result.metadata.shared}
        return render(__file__, "executables.mlir", exports=exports, target=self.hal_target), built
