"""The portable body of an op as MLIR text, which is traced once and then kept in the kernel cache."""

from __future__ import annotations

import ast
import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from sharktank_like import ops
from sharktank_like.ops.base import IMPORTED_AT
from tank_runtime.errors import CompileError

from ..disk import kernel_cache


def body_of(op: ops.Op) -> str:
    """Returns a module whose first function is the trace of the op's reference. It calls any others."""

    def trace() -> bytes:
        # Importing turbine and torch's tracer takes seconds, and a second build needs neither.
        from .linking import link, trace_body

        try:
            return link({}, {op: trace_body(op)}).get_asm().encode()
        except Exception as error:
            if not op.is_free_torch:
                raise
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
            raise CompileError(f"Cannot export {op.in_words()}: {cause}") from error

    if code := _code(type(op).__module__):
        return kernel_cache.cached([op.name, str(op.version), op.to_json(), code], trace).decode()
    return trace().decode()


@functools.cache
def _code(module: str) -> str | None:
    """A digest of an op's file, of the tracer's, and of those that they import, if that is all its code."""
    if not module.startswith(f"{ops.__name__}."):
        return None  # The reference of another package's op may depend on any file.
    roots = (module, f"{__package__}.linking")
    files = [_file_of(name) for root in roots for name in kernel_cache.closure(root, _relative_imports)]
    if any(file.stat().st_mtime > IMPORTED_AT for file in files):
        return None  # This process may be running the file as it was before.
    return kernel_cache.digest(file.read_bytes() for file in files)


def _file_of(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    return Path(spec.origin)


@functools.cache
def _relative_imports(module: str) -> list[str]:
    file = _file_of(module)
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    nodes = ast.walk(ast.parse(file.read_bytes()))
    return [name for node in nodes if isinstance(node, ast.ImportFrom) for name in _imported(node, package)]


def _imported(node: ast.ImportFrom, package: str) -> Iterator[str]:
    if node.level:
        yield (base := importlib.util.resolve_name("." * node.level + (node.module or ""), package))
        if _file_of(base).name == "__init__.py":
            submodules = (f"{base}.{alias.name}" for alias in node.names)
            yield from filter(importlib.util.find_spec, submodules)
