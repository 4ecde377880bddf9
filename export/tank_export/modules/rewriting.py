"""Rewrites an exported graph so that it calls our ops, and reads its tensors from a parameter file."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node, map_arg
from torch.fx.traceback import annotate, preserve_node_meta

from sharktank_like.formats import WeightFormat
from sharktank_like.tensors import DTYPE_NAMES, DTYPES, UNQUANTIZED
from tank_runtime.errors import CompileError

from ..trace import turbine
from ..trace.decomposing import cast
from . import layers
from .guards import guards_of, named_arguments
from .signature import input_nodes, is_checked_id, output_nodes
from .sites import site_of, summary
from .splitting import linear_operands, split_linear
from .weights import Weights

aten = torch.ops.aten
#: A node's `Site` has this key in the metadata that later traces hand on.
SITE = "tank_site"
_STAND_INS: dict[Any, Callable[..., Tensor]] = {
    aten.scaled_dot_product_attention.default: layers.attention,
    aten.layer_norm.default: layers.layer_norm,
}
#: These reductions and formulas have several steps, and lose too much in 16 bits.
_IN_F32 = {
    *(aten.softmax, aten._softmax, aten.log_softmax, aten._log_softmax, aten.logsumexp, aten.cumsum),
    *(aten.sum, aten.mean, aten.var, aten.std, aten.linalg_vector_norm, aten.rms_norm, aten.group_norm),
    *(aten.gelu, aten.silu, aten.sigmoid, aten.softplus, aten.mish, aten.elu),
    *(aten.avg_pool1d, aten.avg_pool2d, aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d),
}
_BLENDING = ("aten.upsample_bi", "aten._upsample_bi")
_CHECKS = ("aten._assert", "aten.sym_constrain_range")


class Rewritten(torch.nn.Module):
    """Takes over the graph of `program`. It can be traced but not run: its parameters have no values.

    It takes and returns flat tensors, with booleans as bytes. `form` is how linears store their weights. If
    it has guards, a last result has the count of each, and `guard_errors` says what a count above 0 means.
    """

    def __init__(
        self, program: ExportedProgram, root: str, form: WeightFormat | None, examples: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.weights, self._graph = Weights(), program.graph
        _refuse_effects(program, root)
        stored = program.state_dict | program.constants
        specs = (spec for spec in program.graph_signature.input_specs if spec.target in stored)
        by_placeholder = {spec.arg.name: str(spec.target) for spec in specs}
        self._names = {
            node: by_placeholder[node.name] for node in self._graph.nodes if node.name in by_placeholder
        }
        self._stored: dict[Node, Any] = {node: stored[name] for node, name in self._names.items()}
        for node in [node for node in self._graph.nodes if str(node.target).startswith(_CHECKS)]:
            self._graph.erase_node(node)
        self._graph.eliminate_dead_code()
        # Splitting a matrix that has a single scale would give each slice its own, and so other values.
        if not form or form.scaling == "row":
            for node in self._linears():
                split_linear(node, self._stored)
        self._graph.eliminate_dead_code()
        self._inputs, self._outputs = input_nodes(program), output_nodes(program)
        #: These nodes depend on parameters alone.
        self._fixed = set(self._stored)
        for node in self._graph.nodes:
            if node.op == "call_function" and self._fixed.issuperset(node.all_input_nodes):
                self._fixed.add(node)

        self._sites = {node: site_of(node, root) for node in self._graph.nodes}
        self._guards = {
            node: [
                guard for guard in guards_of(node) if guard.operand not in self._fixed or _is_dynamic(node)
            ]
            for node in self._graph.nodes
            if not is_checked_id(node, self._inputs)
        }
        self.guard_errors = tuple(
            f"{guard.problem} in {self._sites[node].label}:{self._sites[node].line}"
            for node, guards in self._guards.items()
            for guard in guards
        )
        linears = self._linears()
        largest = self._calibrate(linears, examples) if form and form.activations == "static" else {}
        for node in linears:
            self._replace_linear(node, form, largest)
        self._originals = {node: node.target for node in self._graph.nodes}
        for node in self._graph.nodes:
            _replace_other(node)
        self._graph.eliminate_dead_code()
        for node in (node for node in self._stored if node.users and self._stored[node].numel()):
            self.weights.add(self._names[node], self._stored[node])

        self._slots = {name: f"p{i}" for i, name in enumerate(self.weights.tensors)}
        for name, tensor in self.weights.tensors.items():
            # It is never written to, so it takes no memory.
            placeholder = torch.empty(tensor.type.shape, dtype=DTYPES[tensor.type.dtype])
            self.register_buffer(self._slots[name], turbine.external(placeholder, name))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        counts: list[Tensor] = []
        results = tuple(map(as_bytes, self._run(inputs, counts)))
        return (*results, torch.stack(counts)) if counts else results

    def eager(self) -> Callable[..., list[Tensor]]:
        """Returns the graph with torch's own ops again, but for the quantized linears. Trace it first."""
        for name, tensor in self.weights.tensors.items():
            setattr(self, self._slots[name], tensor.load())
        for node in self._graph.nodes:
            node.target = self._originals[node]
        return lambda *inputs: self._run([x.cpu() for x in inputs])

    def _run(self, inputs: Sequence[Tensor], counts: list[Tensor] | None = None) -> list[Tensor]:
        """Runs the graph. Given `counts`, it also runs the guards, and appends the count of each."""
        values = {node: cast(x, node.meta["val"].dtype) for node, x in zip(self._inputs, inputs, strict=True)}
        for node, tensor in ((node, tensor) for node, tensor in self._stored.items() if node.users):
            own = self._parameter(self._names[node]) if tensor.numel() else torch.zeros(tensor.shape)
            values[node] = cast(own, tensor.dtype)
        for node in (node for node in self._graph.nodes if node.op == "call_function"):
            site = self._sites[node]
            try:
                with preserve_node_meta(), annotate({SITE: site}):
                    guarded = collections.ChainMap({}, values)
                    if counts is not None:
                        for guard in self._guards.get(node, ()):
                            guarded[guard.operand], count = guard.apply(node, guarded)
                            counts.append(count)
                    values[node] = _call(node, guarded.__getitem__)
            except Exception as error:
                raise CompileError(f"Cannot export {site}: {summary(error)}") from error
        return [values[node] for node in self._outputs]

    def _linears(self) -> list[Node]:
        return [
            node for node in self._graph.nodes if node.target is aten.linear.default and _fits_kernel(node)
        ]

    def _parameter(self, name: str) -> Tensor:
        return getattr(self, self._slots[name])

    def _replace_linear(self, node: Node, form: WeightFormat | None, largest: Mapping[str, float]) -> None:
        x, weight, bias = linear_operands(node)
        names, operands = {}, {"weight0": weight} | ({"bias0": bias} if bias else {})
        if form and weight in self._fixed:
            name = self._name(weight)
            names = self.weights.add_quantized(name, self._value(operands.pop("weight0")), form)
            if form.activations == "static":
                names["input_scale"] = self.weights.add_input_scale(name, largest[name], form)
        else:
            form = WeightFormat(DTYPE_NAMES[weight.meta["val"].dtype])
        # What is computed from parameters alone, such as a slice of a joined matrix, is stored as computed.
        for key in [key for key, operand in operands.items() if operand in self._fixed]:
            names[key] = self.weights.add(self._name(operands[key]), self._value(operands.pop(key)))

        def linear(x: Tensor, **computed: Tensor) -> Tensor:
            stored = {key: self._parameter(name) for key, name in names.items()}
            return layers.linear(x, form, int(weight.meta["val"].shape[0]), **computed, **stored)

        node.target, node.args, node.kwargs = linear, (x,), operands  # type: ignore[assignment]

    def _name(self, node: Node) -> str:
        """Returns a parameter's own name. What is computed from one has that name and the last step's."""
        source = node
        if node.target is aten.slice.Tensor and len(node.args) == 4 and node.args[1] == 0:
            return f"{self._name(node.all_input_nodes[0])}[{node.args[2]}:{node.args[3]}]"
        while source.all_input_nodes:
            source = source.all_input_nodes[0]
        return self._names.get(node) or f"{self._names.get(source, 'constant')}:{node.name}"

    @torch.no_grad()
    def _value(self, node: Node) -> Any:
        return self._stored[node].detach().cpu() if node in self._stored else _call(node, self._value)

    @torch.no_grad()
    def _calibrate(self, linears: Sequence[Node], examples: Sequence[Tensor]) -> dict[str, float]:
        """Runs the graph, and returns the largest magnitude among the inputs of each matrix."""
        values = {node: self._value(node) for node in self._stored}
        values |= {node: x.cpu() for node, x in zip(self._inputs, examples, strict=True)}
        nodes = [node for node in self._graph.nodes if node.op == "call_function"]
        last_use = {operand: node for node in nodes for operand in node.all_input_nodes}
        largest: dict[str, float] = {}
        for node in nodes:
            if node in linears:
                x, weight, _ = linear_operands(node)
                seen = values[x].float().abs().max().nan_to_num(torch.inf, torch.inf).item()
                largest[self._name(weight)] = max(seen, largest.get(self._name(weight), 0.0))
            values[node] = _call(node, values.__getitem__)
            for operand in (operand for operand in node.all_input_nodes if last_use[operand] is node):
                del values[operand]
        return largest


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.to(torch.uint8) if tensor.dtype == torch.bool else tensor


def _call(node: Node, value: Callable[[Node], Any]) -> Any:
    """Calls the node's target on the CPU, wherever the module lives."""
    args, kwargs = map_arg((node.args, node.kwargs), value)
    args = tuple(torch.device("cpu") if isinstance(arg, torch.device) else arg for arg in args)
    kwargs = {**kwargs, **({"device": torch.device("cpu")} if "device" in kwargs else {})}
    # A stand-in's result may have other strides than the original's.
    target: Any = (
        aten.reshape.default if node.target in (aten.view.default, aten._unsafe_view.default) else node.target
    )
    return target(*args, **kwargs)


def _is_dynamic(node: Node) -> bool:
    """A constant index that fits the example may not fit an operand of another size."""
    shapes = (getattr(operand.meta.get("val"), "shape", ()) for operand in node.all_input_nodes)
    return not all(isinstance(size, int) for shape in shapes for size in shape)


def _fits_kernel(node: Node) -> bool:
    _, weight, bias = (operand and operand.meta["val"] for operand in linear_operands(node))
    static = weight.ndim == 2 and all(isinstance(size, int) and size > 0 for size in weight.shape)
    return (
        static
        and DTYPE_NAMES.get(weight.dtype) in UNQUANTIZED
        and (bias is None or bias.shape == weight.shape[:1])
    )


def _replace_other(node: Node) -> None:
    dtype = getattr(node.meta.get("val"), "dtype", None)
    if node.target in _STAND_INS:
        node.target = _STAND_INS[node.target]
    elif getattr(node.target, "overloadpacket", None) in _IN_F32 and dtype in (torch.half, torch.bfloat16):
        node.target = functools.partial(layers.in_f32, node.target, dtype)  # type: ignore[arg-type]


def _refuse_effects(program: ExportedProgram, root: str) -> None:
    """A bundle's function is pure. Dropping an update or a random draw would change results silently."""
    nodes = {node.name: node for node in program.graph.nodes}
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise CompileError(
                f"Cannot export {site_of(nodes[spec.arg.name], root)}: it updates {spec.target or 'state'} "
                "in place. Call `.eval()` if it is training, or else return the new value."
            )
    for node in nodes.values():
        if node.meta.get("unbacked_bindings") and torch.is_tensor(node.meta["val"]):
            # IREE's compiler can run out of memory on these, rather than fail.
            raise CompileError(
                f"Cannot export {site_of(node, root)}: the size of its result depends on a tensor's values. "
                "Use torch.where or a mask instead."
            )
        if str(node.target).startswith(_BLENDING) and not node.meta["val"].is_floating_point():
            raise CompileError(
                f"Cannot export {site_of(node, root)}: torch blends bytes in fixed point, and IREE does not. "
                "Convert them, as with `.float()`."
            )
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise CompileError(f"Cannot export {site_of(node, root)}: {node.target.name()} is not supported.")
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            given = named_arguments(node)
            if (
                given.get("train", given.get("training", True))
                and given.get("dropout_p", given.get("p", 1)) != 0
            ):
                raise CompileError(
                    f"Cannot export {site_of(node, root)}: it draws random numbers. "
                    "Call `.eval()` if it is training, or else pass them as an argument."
                )
