"""Exports a torch module to `model.mlir`."""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from iree.compiler import ir
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from sharktank_like.formats import WeightFormat
from sharktank_like.tensors import LazyTensor
from tank_runtime.bundle.signature import ENTRY_POINT, Signature
from tank_runtime.errors import CompileError

from ..trace import turbine
from ..trace.linking import link
from .rewriting import SITE, Rewritten, as_bytes
from .signature import read_signature, with_assumptions
from .sites import Site, export_error, summary

#: This is a module in eager torch, as a function from flat tensors to flat tensors.
Forward = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class ExportedModule:
    #: Errors call the module by the name of its class.
    name: str
    signature: Signature
    weights: Mapping[str, LazyTensor]
    weight_format: WeightFormat | None
    examples: Sequence[Tensor]
    #: This makes what the compiled module must match. It is put off, as it may have to quantize the weights.
    make_reference: Callable[[], Forward]


def export_module(
    module: torch.nn.Module, examples: Any, dynamic_shapes: Any, form: WeightFormat | None, mlir: Path
) -> ExportedModule:
    """Writes the program to `mlir`. With `form`, its linears store their weights in that format."""
    name = type(module).__name__
    args, kwargs = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
    args, kwargs = tree_map_only(Tensor, _fresh, (args, kwargs))
    program = _capture(module, args, kwargs, dynamic_shapes)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    signature = read_signature(program)
    rewritten = Rewritten(program, name, form, tensors)
    traced = _trace(rewritten, tensors, [argument.shape for argument in signature.inputs], name)
    signature = replace(with_assumptions(signature, traced), guards=rewritten.guard_errors)
    _write_mlir(traced, name, mlir)
    make_reference = rewritten.eager if form else lambda: _flat_forward(module, args, kwargs)
    return ExportedModule(name, signature, rewritten.weights.tensors, form, tensors, make_reference)


def _flat_forward(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Forward:
    """Each call runs on a copy of the module, which shares its tensors, as a call may fill a cache."""
    shared = [*module.parameters(), *module.buffers()]
    shared += [value for each in module.modules() for value in vars(each).values() if torch.is_tensor(value)]

    def forward(*tensors: Tensor) -> list[Tensor]:
        given, own = iter(tensors), module
        with contextlib.suppress(Exception):  # Not all modules can be copied.
            own = copy.deepcopy(module, {id(tensor): tensor for tensor in shared})
        new_args, new_kwargs = tree_map_only(Tensor, lambda _: next(given), (args, kwargs))
        # Under a mode, as in an export, torch's layers leave their fused paths, which zero the padding.
        with torch.overrides.BaseTorchFunctionMode():
            return [leaf for leaf in tree_leaves(own(*new_args, **new_kwargs)) if leaf is not None]

    return forward


def _fresh(tensor: Tensor) -> Tensor:
    """A tensor that is given twice would be traced as one argument, and strides would become conditions."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CompileError("An argument is sparse or nested, which tank does not compile. Make it dense.")
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _capture(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    """Returns the module as a graph without side effects, in which linears and attention are still whole."""
    # When it fails, torch prints the graph so far and logs a traceback.
    logging.disable(max(logging.ERROR, disabled := logging.root.manager.disable))
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore", FutureWarning)
            program = torch.export.export(
                module,
                args,
                kwargs,
                dynamic_shapes=dynamic_shapes,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
            return program.run_decompositions({})
    except Exception as error:
        raise export_error(module, error) from None
    finally:
        logging.disable(disabled)


def _trace(
    rewritten: Rewritten, examples: Sequence[Tensor], shapes: Sequence[Sequence[Any]], root: str
) -> ExportedProgram:
    dynamic = [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(shape) if not isinstance(size, int)}
        for shape in shapes
    ]
    args = tuple(as_bytes(tensor.cpu()) for tensor in examples)
    try:
        return turbine.trace(rewritten, args, (tuple(dynamic),) if args else None, is_free_torch=True)
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(f"Cannot export {_stopped_at(error) or root}: {summary(error)}") from None


def _write_mlir(program: ExportedProgram, root: str, path: Path) -> None:
    """Gives each op its submodule and source line as its location, which the compiler's errors quote."""
    sites = {node: node.meta.get("custom", {}).get(SITE, Site(root)) for node in program.graph.nodes}
    for node, site in sites.items():
        # The importer takes an op's location from its stack trace.
        node.meta["stack_trace"] = f'File "{site.label}", line {site.line}, in forward'
        if node.target is torch.ops.higher_order.with_effects:
            raise CompileError(f"Cannot lower {site}: IREE has no {node.args[1]}. Write it with other ops.")
    by_location = {f'"{site.label}":{site.line}:': site for site in sites.values()}

    def site_in(text: str) -> Site | str:
        return next((site for key, site in by_location.items() if key in text), root)

    try:
        module = link({ENTRY_POINT: program})
    except Exception as error:
        raise CompileError(
            f"Cannot lower {_stopped_at(error) or site_in(str(error))}: {summary(error)}"
        ) from None
    for function in (op for op in module.regions[0].blocks[0] if op.operation.name == "func.func"):
        if "tank.op" in function.attributes:
            function.operation.walk(_forget_location)
            continue
        for op in function.regions[0].blocks[0]:
            if op.operation.name == "torch.operator":
                site = site_in(str(op.location))
                name = op.attributes["name"].value.removeprefix("torch.")
                raise CompileError(f"Cannot lower {site}: IREE has no {name}. Write it with other ops.")
    path.write_text(module.get_asm(enable_debug_info=True), encoding="utf-8")


def _stopped_at(error: Exception) -> Site | None:
    """The frames of torch's interpreter and of the importer hold the node that they stopped at."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = (frame.f_locals.get("node") for frame in reversed(frames))
    sites = (node.meta.get("custom", {}).get(SITE) for node in nodes if isinstance(node, torch.fx.Node))
    return next(filter(None, sites), None)


def _forget_location(op: ir.Operation) -> ir.WalkResult:
    op.location = ir.Location.unknown(op.context)
    for block in (block for region in op.regions for block in region):
        for argument in block.arguments:
            argument.set_location(op.location)
    return ir.WalkResult.ADVANCE
