"""iree-turbine, with the repairs that it needs beside this torch and this IREE."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter
from iree.turbine import aot
from iree.turbine.aot.compiled_module import ExportTargetDef
from iree.turbine.aot.support.procedural import exported_program
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from sharktank_like.tensors import DTYPES, Dim, TensorType

from .decomposing import decompositions
from .repairs import repair_graph

#: Turbine makes a global of any constant with over 1,024 elements. A body must hold its own codebook.
exported_program.INLINE_TENSOR_VOLUME_LIMIT = 4096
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
#: With symbolic sizes, torch's cache of the results' shapes takes a third of a trace's time and saves none.
_without_shape_cache = functools.partial(torch._dynamo.config.patch, fake_tensor_cache_enabled=False)

for _name in LOST_ISINSTANCE:
    _kind = getattr(ir, _name)
    if not hasattr(_kind, "isinstance"):
        _kind.isinstance = classmethod(lambda cls, value: isinstance(value, cls))


@_without_shape_cache()
def trace(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    dynamic_shapes: Any,
    is_free_torch: bool,
) -> ExportedProgram:
    """Calls `torch.export`, and removes the run-time assertions, which do not lower.

    Free torch is any code that was not written for IREE, as tank's references are. It is traced a second
    time, which turns its in-place updates into plain ones, decomposes its ops and repairs them.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.export.export(
            module, args, dynamic_shapes=dynamic_shapes, prefer_deferred_runtime_asserts_over_guards=True
        )
        if is_free_torch:
            program = program.run_decompositions(dict(decompositions()))
            repair_graph(program.graph)
    _tidy(program.graph)
    return program


@_without_shape_cache()
def trace_pure(function: Callable[..., Any], types: Sequence[TensorType]) -> GraphModule:
    """As `trace`, for free torch that changes no tensor. It takes a quarter of the time."""
    sizes = ShapeEnv(duck_shape=False)
    names = sorted({size.name for each in types for size in each.shape if isinstance(size, Dim)})
    dims: dict[str, Any] = {}
    for i, name in enumerate(names):
        symbol = sizes.create_symbol(3 + 2 * i, ConstantSource(name), DimDynamic.DYNAMIC)
        dims[name] = sizes.create_symintnode(symbol, hint=3 + 2 * i)
    with FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True):
        examples = [torch.empty(each.sizes(dims), dtype=DTYPES[each.dtype]) for each in types]
    traced = make_fx(function, dict(decompositions()), tracing_mode="symbolic")(*examples)
    if not all(dim.node.expr.is_symbol for dim in dims.values()):
        raise ValueError("its trace holds for only one number of rows")
    repair_graph(traced.graph)
    _tidy(traced.graph)
    return traced


def _tidy(graph: Graph) -> None:
    for node in list(graph.nodes):
        node.target = _SYNONYMS.get(node.target, node.target)
        if str(node.target).startswith(_ASSERTS):
            graph.erase_node(node)
    graph.eliminate_dead_code()


def external(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Marks `tensor` to be exported as the parameter `name` of the scope "model"."""
    aot.ExternalTensorTrait(external_scope="model", external_name=name).set(tensor)
    return tensor


def to_mlir(programs: Mapping[str, ExportedProgram | GraphModule]) -> ir.Operation:
    """Returns a torch-dialect module named "module" with one public function for each program."""
    named = aot.FxPrograms()
    named.programs.update(
        {n: ExportTargetDef(p) for n, p in programs.items() if isinstance(p, ExportedProgram)}
    )
    module = aot.export(named).mlir_module
    for name, program in programs.items():
        if isinstance(program, GraphModule):
            importer = FxImporter(context=module.context, config_check=False)
            function = importer.import_stateless_graph(program.graph, func_name=name)
            function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get(module.context)
            module.regions[0].blocks[0].append(function)
    return module
