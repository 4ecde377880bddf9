"""Folds each run of plain torch in a trace into one `PlainTorch` op."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..ops.plain_torch import CONSTANT, PlainTorch, Port
from ..tensors import DTYPE_NAMES, Dim
from .graph import Input, Node, Ref, Result, Shape, Sizes, live, map_refs
from .tracer import TraceError

_Value = tuple[Node, int]
#: Between ops, a type that buffers cannot have is held as this one.
_HELD_AS = {torch.bool: "i32", torch.int8: "i32", torch.int16: "i32", torch.float64: "f32"}


def fold_plain(nodes: Sequence[Node], results: Sequence[Ref], sizes: Sizes) -> tuple[list[Node], list[Ref]]:
    """Returns the graph without ATen ops and constants. Each node reads a value in the shape that it has."""
    nodes, shapes = _with_copies(live(nodes, results), results)
    last_use = {ref.value: i for i, node in enumerate(nodes) for ref in node.refs()}
    last_use |= {ref.value: len(nodes) for ref in results}
    inputs = [node for node in nodes if isinstance(node.target, Input)]
    folded: list[Node] = []
    run: dict[Node, None] = {}
    made: dict[_Value, Ref] = {}

    def end_run(position: int) -> None:
        values = ((node, i) for node in run for i in range(len(node.results)))
        if wanted := [value for value in values if last_use.get(value, -1) >= position]:
            folded.append(node := _Writer(sizes, made, inputs).fold(list(run), wanted, shapes))
            made.update({value: node.result(i) for i, value in enumerate(wanted)})
        run.clear()

    def moved(ref: Ref) -> Ref:
        return made[ref.value].reshaped(*ref.shape) if ref.value in made else ref

    for position, node in enumerate(nodes):
        if node.is_plain:
            run[node] = None
        elif not node.is_constant:
            if node.has_effects or any(ref.node in run for ref in node.refs()):
                end_run(position)
            node.args = map_refs(node.args, moved)
            folded.append(node)
    end_run(len(nodes))
    return folded, [moved(ref) for ref in results]


def _with_copies(nodes: Sequence[Node], results: Sequence[Ref]) -> tuple[list[Node], dict[_Value, Shape]]:
    """A value gets the shape that the first op to read it needs. One that needs another gets a copy."""
    shapes: dict[_Value, Shape] = {}
    extended: list[Node] = []

    def fitted(ref: Ref) -> Ref:
        own = (
            shapes.setdefault(ref.value, ref.shape)
            if ref.node.is_plain
            else ref.node.result(ref.position).shape
        )
        if own == ref.shape and not ref.node.is_constant:
            return ref
        extended.append(Node(torch.ops.aten.clone.default, [ref], [Result(ref.shape, ref.dtype)]))
        return fitted(extended[-1].result())

    for node in nodes:
        if not node.is_plain:
            node.args = map_refs(node.args, fitted)
        extended.append(node)
    for ref in results:
        shapes.setdefault(ref.value, ref.shape)
    return extended, shapes


class _Writer:
    """Writes one op. It numbers values and sizes by their first use, so equal runs give equal ops."""

    def __init__(self, sizes: Sizes, made: dict[_Value, Ref], inputs: Sequence[Node]) -> None:
        self.sizes, self.made, self.inputs = sizes, made, inputs
        self.numbers: dict[_Value, int] = {}
        self.dims: dict[str, str] = {}

    def fold(self, run: list[Node], wanted: list[_Value], shapes: dict[_Value, Shape]) -> Node:
        inside = set(run)
        read = dict.fromkeys(ref.value for node in run for ref in node.refs() if ref.node not in inside)
        taken = [value for value in read if not value[0].is_constant]
        calls = [*(node for node, _ in read if node.is_constant), *run]
        results = [node.results[i] for node, i in wanted]
        results = [
            Result(shapes[value] if value in shapes else self._flat(each.shape), each.dtype)
            for value, each in zip(wanted, results, strict=True)
        ]
        taken += self._for_sizes(taken, calls)
        operands = [self.made.get(value) or value[0].result(value[1]) for value in taken]
        values = [*taken, *((node, i) for node in calls for i in range(len(node.results)))]
        self.numbers = {value: number for number, value in enumerate(values)}
        takes = tuple(self._port(ref.shape, ref.dtype) for ref in operands)
        code = {
            "inputs": [_name(ref.dtype) for ref in operands],
            "calls": [self._call(node) for node in calls],
            "outputs": [self.numbers[value] for value in wanted],
        }
        gives = tuple(self._port(*each) for each in results)
        return Node(PlainTorch(takes, gives, json.dumps(code, separators=(",", ":"))), operands, results)

    def _for_sizes(self, taken: list[_Value], calls: list[Node]) -> list[_Value]:
        """Returns the arguments to add, so that each size that the run uses is an axis of an operand."""
        axes = {size for v in taken for size in (self.made.get(v) or v[0].result(v[1])).shape}
        sizes = (size for node in calls for result in node.results for size in result.shape)
        missing = {self.sizes[name] for size in sizes for name in self.sizes.factors(size)[1]} - axes
        added = [next(n for n in self.inputs if size in n.results[0].shape) for size in sorted(missing)]
        return [(node, 0) for node in dict.fromkeys(added or ([] if taken else self.inputs[:1]))]

    def _flat(self, shape: Shape) -> Shape:
        factor, names = self.sizes.factors(math.prod(shape))
        return (*(self.sizes[name] for name in names), factor)

    def _dim(self, name: str) -> str:
        return self.dims.setdefault(name, f"d{len(self.dims)}")

    def _port(self, shape: Shape, dtype: torch.dtype) -> Port:
        axes = [self.sizes.factors(size) for size in shape]
        if any(len(names) > 1 for _, names in axes):
            raise TraceError("it gives an op an axis that is the product of two sizes")
        if not (name := _HELD_AS.get(dtype) or DTYPE_NAMES.get(dtype)):
            raise TraceError(f"it keeps a tensor of {dtype} from one op to the next")
        return Port(tuple(Dim(self._dim(names[0]), k) if names else k for k, names in axes), name)

    def _call(self, node: Node) -> list[Any]:
        if node.is_constant:
            placed = {"dtype": node.target.dtype, "device": node.target.device}
            return [CONSTANT, self._encoded(node.target.flatten().tolist(), False), self._encoded(placed)]
        name = f"{node.target.overloadpacket.__name__}.{node.target._overloadname}"
        return [name, self._encoded(node.args), self._encoded(node.kwargs)]

    def _encoded(self, item: Any, has_sizes: bool = True) -> Any:
        match item:
            case Ref():
                return {"value": self.numbers[item.value], "shape": self._encoded(item.shape)}
            case list() | tuple():
                return [self._encoded(each, has_sizes) for each in item]
            case dict():
                return {key: self._encoded(each) for key, each in item.items()}
            case torch.dtype():
                return {"dtype": _name(item)}
            case torch.device():
                return {"device": None}
            case int() if has_sizes and (split := self.sizes.factors(item))[1]:
                return {"size": [split[0], *map(self._dim, split[1])]}
            case None | int() | float() | str():
                return item
        raise TraceError(f"it passes torch a {type(item).__name__}, which a program cannot hold")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
