"""Says where in the user's module something went wrong."""

from __future__ import annotations

import linecache
import operator
import re
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
from torch._ops import OpOverload
from torch.fx import Node

from tank_runtime.errors import CompileError

_FRAME = re.compile(r'File "([^"]+)", line (\d+),')
_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))


@dataclass(frozen=True)
class Site:
    #: The path starts at the root's class, as in "Encoder.layers.0.mlp".
    path: str
    #: An op is named like "aten.cumsum".
    op: str = ""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()[:100]
        pieces = (self.path, self.op, self.file and f"{self.file}:{self.line}")
        return ", ".join(filter(None, pieces)) + (f" (`{code}`)" if code else "")

    @property
    def label(self) -> str:
        """This stands where a file's name would in the op's location in `model.mlir`."""
        return ", ".join(filter(None, (self.path, self.op, Path(self.file).name or "?")))


def _site(root: str, path: str, op: object, frames: list[tuple[str, int]]) -> Site:
    own = [frame for frame in frames if not frame[0].startswith((*_LIBRARIES, "<"))]
    name = str(op.overloadpacket) if isinstance(op, OpOverload) else op if isinstance(op, str) else ""
    return Site(f"{root}.{path}" if path else root, name, *(own[-1] if own else ()))


def site_of(node: Node, root: str) -> Site:
    """Returns the innermost submodule, and the innermost line outside torch, that made `node`."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    while not isinstance(source.target, OpOverload) and source.users:  # Arithmetic on sizes has no op.
        source = next(iter(source.users))
    return _site(root, paths[-1] if paths else "", source.op != "output" and source.target, frames)


def export_error(module: torch.nn.Module, error: Exception) -> CompileError:
    """Shortens what `torch.export` raised, and says where in the module it happened."""
    paths, path, frames = {id(each): name for name, each in module.named_modules()}, None, []
    op, function = None, ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        path = paths.get(id(frame.f_locals.get("self")), path)
        if path is not None:
            frames.append((frame.f_code.co_filename, line))
        op = op or next((value for value in frame.f_locals.values() if type(value) is OpOverload), None)
        # Where no op is running, as at a branch, the error names the function of torch.nn that was called.
        package = frame.f_globals.get("__name__", "")
        if package.startswith("torch.nn.") and package != "torch.nn.modules.module":
            function = f"nn.{frame.f_code.co_qualname}"
        elif not package.startswith("torch."):
            function = ""
    site = _site(type(module).__name__, path or "", op or function, frames)
    return CompileError(f"Cannot export {site}: {summary(error)}")


def named_ops(text: str) -> str:
    """Lists the ops that sites name in a program or a message."""
    return ", ".join(sorted(set(re.findall(r", ([a-z_]+\.\w+), ", text))))


def summary(error: Exception) -> str:
    """Returns an error's first line, and the first item of a list that follows it."""
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    first = first.split(" For more information")[0]
    if "data-dependent" in first:
        return "it branches on, or takes a size from, a tensor's values. Use torch.where or a mask instead."
    return " ".join([first, *(line.strip(" -") for line in rest[:1] if line.lstrip().startswith("-"))])[:400]
