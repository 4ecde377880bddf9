"""Compiles the C kernels with the Clang that the `ziglang` package holds, for IREE to link into the VMFB."""

from __future__ import annotations

import importlib.util
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from sharktank_like.ops import Op
from tank_runtime.errors import CompileError
from tank_runtime.machine.cpu_levels import CpuLevel

from ...disk import kernel_cache
from ...disk.scratch import check_disk_errors
from ...templates import render
from ..parallel import compile_each
from ..recorder import Backend, Executable, Kernel, Operands, Recorder
from . import arch
from .plans import PLANS

_SOURCES = Path(__file__).parent
_FLAGS = (
    *("-std=gnu17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    # IREE's loader offers no library, so nothing may turn into a call to one.
    *("-ffreestanding", "-fno-builtin", "-fno-math-errno", "-fno-stack-protector", "-fno-unwind-tables"),
    # The rounding tricks need each sum to be rounded, so this is as far as fast maths goes.
    "-ffp-contract=fast",
)


def _c_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"{{{', '.join(map(_c_value, value))}}}"
    if isinstance(value, PurePath):
        return f'"{value}"'
    if isinstance(value, float):
        return value.hex()
    return value.upper() if isinstance(value, str) else str(int(value or 0))


class CpuBackend(Backend):
    copies_parameters = False
    compile_from = "executable-sources"

    def __init__(self, level: CpuLevel) -> None:
        self.level, self.hal_target = level, arch.hal_target(level)

    def has_kernels(self, op: Op) -> bool:
        return type(op) in PLANS

    def plan(self, op: Op, recorder: Recorder, operands: Mapping[str, Any]) -> None:
        PLANS[type(op)](op, recorder, Operands(op, operands), self.level.lanes)

    def build(self, kernels: Sequence[Kernel], folder: Path) -> tuple[str, dict[Kernel, Executable]]:
        symbols = {kernel: f"{kernel.source.replace('.', '_')}_{_digest(kernel)}" for kernel in kernels}
        named = {symbol: kernel for kernel, symbol in symbols.items()}
        compile_each(lambda symbol: self._compile(symbol, named[symbol], folder), list(named))
        built = {
            kernel: Executable(f"@kernels::@cpu::@{s}", len(kernel.scalars)) for kernel, s in symbols.items()
        }
        return render(__file__, "executable.mlir", kernels=named, target=self.hal_target), built

    def entry_source(self, symbol: str, kernel: Kernel) -> str:
        file, function = kernel.source.split(".")
        constants = [(name, _c_value(value)) for name, value in kernel.constants]
        names = {"file": file, "function": function, "symbol": f"{symbol}_body"}
        return render(
            __file__, "entry.c", kernel=kernel, constants=constants, lanes=self.level.lanes, **names
        )

    def _compile(self, symbol: str, kernel: Kernel, folder: Path) -> None:
        (entry := folder / f"{symbol}.c").write_text(self.entry_source(symbol, kernel), encoding="utf-8")
        sources = [file.read_bytes() for file in kernel_cache.closure(entry, _files_named_in)]
        key: list[str | bytes] = [*_FLAGS, *arch.clang_flags(self.level), *sources]
        code = kernel_cache.cached(key, lambda: _run_clang(entry, self.level, kernel))
        entry.with_suffix(".o").write_bytes(code)


def _digest(kernel: Kernel) -> str:
    """A symbol follows from its kernel alone, so that any program can use the same object file."""
    constants = [(name, _c_value(value)) for name, value in kernel.constants]
    return kernel_cache.digest([repr((kernel.buffers, kernel.writes, kernel.scalars, constants))])[:12]


def _files_named_in(file: Path) -> list[Path]:
    """An `#include` may take its file from a macro, so each string that names one of our files counts."""
    names = re.findall(r'"([\w./-]+\.[ch])"', file.read_text(encoding="utf-8"))
    paths = (folder / name for name in names for folder in (file.parent, _SOURCES))
    return [path.resolve() for path in paths if path.is_file()]


def clang_command(level: CpuLevel) -> list[str]:
    spec = importlib.util.find_spec("ziglang")
    if not spec or not spec.origin:
        raise CompileError("Compiling for a CPU needs the ziglang package: pip install ziglang.")
    zig = Path(spec.origin).parent
    folders = ("-isystem", str(zig / "lib/include"), "-I", str(_SOURCES))
    return [str(zig / "zig"), "clang", *_FLAGS, *arch.clang_flags(level), *folders]


def _run_clang(entry: Path, level: CpuLevel, kernel: Kernel) -> bytes:
    done = subprocess.run([*clang_command(level), "-c", entry.name], cwd=entry.parent, capture_output=True)
    if done.returncode:
        check_disk_errors(done.stderr)
        log = done.stderr.decode(errors="replace")
        raise CompileError(f"Could not compile the kernel {kernel.source}:\n{log[:2000]}")
    return entry.with_suffix(".o").read_bytes()
