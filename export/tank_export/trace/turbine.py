"""iree-turbine, with the repairs that it needs beside this torch and this IREE."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from iree.compiler import ir
from iree.turbine import aot
from iree.turbine.aot.compiled_module import ExportTargetDef
from torch.export import ExportedProgram

#: Turbine calls `X.isinstance(value)` on these, which the MLIR bindings no longer have.
LOST_ISINSTANCE = (
    "IntegerType",
    "RankedTensorType",
    "IndexType",
    "F16Type",
    "F32Type",
    "F64Type",
    "OpResult",
    "BlockArgument",
)
_ASSERTS = ("aten._assert_scalar", "aten._assert_tensor_metadata", "aten.sym_constrain_range")
#: IREE lowers these ops only under another name.
_SYNONYMS = {
    torch.ops.aten.__and__.Tensor: torch.ops.aten.bitwise_and.Tensor,
    torch.ops.aten.__or__.Tensor: torch.ops.aten.bitwise_or.Tensor,
    torch.ops.aten.__xor__.Tensor: torch.ops.aten.bitwise_xor.Tensor,
    torch.ops.aten.__rshift__.Tensor: torch.ops.aten.bitwise_right_shift.Tensor,
    torch.ops.aten.detach_.default: torch.ops.aten.detach.default,
}

for _name in LOST_ISINSTANCE:
    _kind = getattr(ir, _name)
    if not hasattr(_kind, "isinstance"):
        _kind.isinstance = classmethod(lambda cls, value: isinstance(value, cls))


def trace(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    dynamic_shapes: Any,
    functionalize: bool = True,
    decompositions: Mapping[Any, Any] | None = None,
) -> ExportedProgram:
    """Calls `torch.export`, and removes the run-time assertions, which do not lower.

    `functionalize` turns in-place updates into plain ones and applies `decompositions`. It traces a second
    time, so a module without such updates is faster without it.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.export.export(
            module, args, dynamic_shapes=dynamic_shapes, prefer_deferred_runtime_asserts_over_guards=True
        )
        if functionalize:
            program = program.run_decompositions(dict(decompositions or {}))
    for node in list(program.graph.nodes):
        node.target = _SYNONYMS.get(node.target, node.target)
        if str(node.target).startswith(_ASSERTS):
            program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    return program


def external(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Marks `tensor` to be exported as the parameter `name` of the scope "model"."""
    aot.ExternalTensorTrait(external_scope="model", external_name=name).set(tensor)
    return tensor


def to_mlir(programs: Mapping[str, ExportedProgram]) -> ir.Operation:
    """Returns a torch-dialect module named "module" with one public function for each program."""
    named = aot.FxPrograms()
    named.programs.update({name: ExportTargetDef(program) for name, program in programs.items()})
    return aot.export(named).mlir_module
