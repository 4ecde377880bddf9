"""Exports a module to `model.mlir`, and writes its bundle."""

from __future__ import annotations

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from iree.compiler import ir
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from sharktank_like.containers import irpa
from sharktank_like.formats import SCHEMES, WeightFormat, scheme_format
from sharktank_like.progress import stage
from tank_runtime.bundle.file_names import MLIR, PARAMETERS
from tank_runtime.bundle.manifest import Manifest, Parameter
from tank_runtime.bundle.signature import ENTRY_POINT
from tank_runtime.errors import CompileError, OptionError
from tank_runtime.versions import tool_versions

from ..building.finishing import finish
from ..disk import atomic
from ..disk.bundle_folder import new_bundle
from ..targets import Target, find_target
from ..trace import turbine
from ..trace.linking import link
from .checking import check_bundle, eager_forward
from .decomposing import decompositions
from .repairs import repair_graph
from .rewriting import SITE, Rewritten, as_bytes
from .signature import read_signature, with_assumptions
from .sites import Site, export_error, summary


def write_module_bundle(
    module: torch.nn.Module,
    examples: Any,
    path: Path,
    dynamic_shapes: Any,
    options: Mapping[str, Any],
    verify: bool,
    assets: Mapping[str, bytes] | None = None,
    compiled: bool = True,
) -> None:
    if not isinstance(module, torch.nn.Module):
        raise OptionError(f"build_module takes a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(examples, tuple | list | Mapping):
        raise OptionError(
            "example_args must be a tuple of arguments, as in (x,), or a dict of keyword arguments."
        )
    target, quant, root = (
        find_target(options.get("target", "auto")),
        options.get("quant", "keep"),
        type(module),
    )
    with new_bundle(path, [PARAMETERS, *(assets or ())]) as folder:
        args, kwargs = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
        args, kwargs = torch.utils._pytree.tree_map_only(Tensor, _fresh, (args, kwargs))
        program = _capture(module, args, kwargs, dynamic_shapes)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        signature = read_signature(program)
        shapes = [argument.shape for argument in signature.inputs]
        form = _weight_format(quant, target)
        rewritten = Rewritten(program, root.__name__, form, tensors)
        traced = _trace(rewritten, tensors, shapes, root.__name__)
        signature = with_assumptions(signature, traced)
        _write_mlir(traced, root.__name__, folder / MLIR)
        weights = rewritten.weights.tensors
        atomic.require_space(folder, sum(tensor.type.nbytes for tensor in weights.values()), path)
        irpa.write(folder / PARAMETERS, weights, lambda size: None)
        manifest = Manifest(
            target=target.name,
            entry_points=(ENTRY_POINT,),
            parameters={name: Parameter(t.type.shape, t.type.dtype) for name, t in weights.items()},
            options={"quant": quant, "target": target.name},
            tools=tool_versions(),
            module=signature,
        )
        for name, data in (assets or {}).items():
            (folder / name).write_bytes(data)
        finish(folder, manifest, target if compiled else None)
        if verify:
            forward = rewritten.eager() if form else eager_forward(module, args, kwargs)
            with stage("Checking against eager torch"):
                check_bundle(folder, root.__name__, forward, tensors, _least_tolerance(form, target, tensors))


def _least_tolerance(form: WeightFormat | None, target: Target, examples: Sequence[Tensor]) -> float:
    """An fp8 input may fall on either side of a tie. A GPU's matrix units may keep as few bits as f16 has."""
    on_gpu = target.runs_on.is_gpu or not all(x.is_cpu for x in examples)
    return 3e-2 if form and form.activations != "wide" else 5e-3 if on_gpu else 0


def _fresh(tensor: Tensor) -> Tensor:
    """A tensor that is given twice would be traced as one argument, and strides would become conditions."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CompileError("An argument is sparse or nested, which tank does not compile. Make it dense.")
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _weight_format(quant: str, target: Target) -> WeightFormat | None:
    return scheme_format(quant, target.fp8[0]) if quant in SCHEMES else None


def _capture(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    """The module as a graph without side effects, in which linears and attention are still whole."""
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
        program = turbine.trace(
            rewritten, args, (tuple(dynamic),) if args else None, decompositions=decompositions()
        )
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(f"Cannot export {_stopped_at(error) or root}: {summary(error)}") from None
    repair_graph(program.graph)
    return program


def _write_mlir(program: ExportedProgram, root: str, path: Path) -> None:
    """Each op of the module has its submodule and source line as its location."""
    sites = {node: node.meta.get("custom", {}).get(SITE, Site(root)) for node in program.graph.nodes}
    for node, site in sites.items():
        node.meta["stack_trace"] = site.as_stack_trace()
        if node.target is torch.ops.higher_order.with_effects:
            raise CompileError(f"Cannot lower {site}: IREE has no {node.args[1]}. Write it with other ops.")
    by_location = {
        f'"{site.as_stack_trace().split(chr(34))[1]}":{site.line}:': site for site in sites.values()
    }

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
