"""Finds tank's layers in a traced graph. What matches no pattern stays plain torch, which is only slower."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ...layers import Embedding, Matrix, Projection, RmsNorm
from ...layers.traced import Attend, ChosenExperts, Lookup, Normalize, Product
from ...tensor_names import BIAS
from ...tracing.graph import Node, Ref, Result, live, users_of
from ...tracing.patterns import NO_PAIR, both_orders, operands, parameter_of, slice_of
from ...tracing.simplifying import permutation
from .naming import Names, Origin
from .rotation import Rotations
from .stand_ins import Boundary

aten = torch.ops.aten
#: A linear with fewer outputs weighs experts or heads, and is not worth quantizing.
_FEWEST_OUTPUTS = 16


class Fuser:
    """Each rule looks at one node, and may turn it into a layer. Nodes that are then unused go away."""

    def __init__(self, nodes: list[Node], names: Names, tokens: Ref, rotations: Rotations) -> None:
        self.nodes, self.names, self.tokens, self.rotations = nodes, names, tokens, rotations
        self.rows, self.users = tokens.numel, users_of(nodes)

    def fuse(self, table: str, head: str) -> list[Node]:
        """`table` and `head` are transformers' names for the embedding and the LM head."""
        self._table, self._head = table, head
        for rule in (
            self._lookup,
            self._linear,
            self._bias,
            self._norm,
            self._router,
            self._gate,
            self._rope,
        ):
            self._apply(rule)
        self._join_siblings()
        for rule in (self._whole_qkv, self._norm_before, self._multiplier, self._residual):
            self._apply(rule)
        return self.nodes

    def _apply(self, rule: Callable[[Node], None]) -> None:
        for node in self.nodes:
            rule(node)
        self.nodes = live(self.nodes, [])
        self.users = users_of(self.nodes)

    def _become(self, node: Node, layer: Any, *inputs: Ref) -> None:
        node.target, node.kwargs = layer, {}
        node.args = [ref.reshaped(self.rows, ref.numel // self.rows) for ref in inputs]
        node.results = [Result((self.rows, node.result().numel // self.rows), torch.float32)]

    def _is_rows(self, ref: Any, width: int) -> bool:
        """Returns whether it has one vector of `width` floats for each row."""
        if not isinstance(ref, Ref) or ref.dtype != torch.float32:
            return False
        return ref.numel == self.rows * width and ref.shape[-1] == width

    def _single(self, ref: Any, node: Node, kinds: Any = Product) -> Any:
        """Returns the layer that made `ref`, if only `node` reads it, and in the shape of its own result."""
        if not (
            isinstance(ref, Ref) and isinstance(ref.node.target, kinds) and self.users[ref.node] == [node]
        ):
            return None
        width = ref.numel // self.rows
        fits = self._is_rows(ref, width) and node.result().numel == ref.numel and node.refs().count(ref) == 1
        return ref.node.target if fits else None

    def _lookup(self, node: Node) -> None:
        table, ids, *_ = operands(node, aten.embedding) or NO_PAIR
        if (name := parameter_of(table)) and ids.value == self.tokens.value:
            own = self.names.module(Origin(name, True), "token_embd" if name == self._table else None)
            self._become(node, Lookup(Embedding(own, *table.shape)))

    def _linear(self, node: Node) -> None:
        x, matrix = operands(node, aten.mm) or operands(node, aten.bmm) or NO_PAIR
        if not x or not self._is_rows(x, matrix.shape[-2]):
            return
        inputs, outputs = matrix.shape[-2:]
        matrix, swapped = (operands(matrix, aten.expand) or [matrix])[0], False
        if turned := next(
            filter(None, (operands(matrix, op) for op in (aten.t, aten.transpose, aten.permute))), None
        ):
            moved = [turned[0].shape[axis] for axis in permutation(matrix.node.target, turned)]
            matrix, swapped = turned[0], [size for size in moved if size != 1] == [inputs, outputs]
            if not swapped:
                return
        if not (name := parameter_of(matrix)):
            return
        shape = tuple(self.names.stored[name].shape)
        as_stored = shape == (outputs, inputs) and (swapped or 1 in shape)
        if as_stored or (shape == (inputs, outputs) and not swapped):
            is_head = name == self._head
            own = self.names.module(Origin(name, True, not as_stored), "output" if is_head else None)
            projection = Projection(
                own, inputs, (Matrix(own, outputs),), out_dtype="f32" if is_head else None
            )
            self._become(node, Product(projection, is_router=outputs < _FEWEST_OUTPUTS and not is_head), x)

    def _bias(self, node: Node) -> None:
        for y, bias in both_orders(operands(node, aten.add)):
            if (product := self._single(y, node)) and (name := parameter_of(bias)):
                (matrix,) = product.projection.matrices
                if not matrix.bias and bias.numel == bias.shape[-1] == matrix.outputs:
                    self.names.add(Origin(name), matrix.name + BIAS)
                    self._become(
                        node, _changed(product, matrices=(replace(matrix, bias=True),)), *y.node.args
                    )

    def _norm(self, node: Node) -> None:
        for scaled, weight in both_orders(operands(node, aten.mul)):
            if not (name := parameter_of(weight)) or not self._is_rows(node.result(), weight.numel):
                continue
            for x, factor in both_orders(operands(scaled, aten.mul)):
                eps = _epsilon(x, factor)
                if eps and self._is_rows(x, weight.numel) and weight.shape[-1] == weight.numel:
                    norm = RmsNorm(self.names.module(Origin(name)), weight.numel, eps)
                    return self._become(node, Normalize(norm), x)

    def _router(self, node: Node) -> None:
        """A router is not quantized, and gives its logits in f32."""
        if not isinstance(experts := node.target, ChosenExperts):
            return
        found = [node.args[1].node]
        for each in found:
            if each.is_plain:
                found += {ref.node: None for ref in each.refs() if ref.node not in found}
            elif isinstance(product := each.target, Product):
                is_choice = product.projection.matrices[0].outputs == experts.routing.experts
                if is_choice and all(user.is_plain for user in self.users[each]):
                    each.target = replace(_changed(product, out_dtype="f32"), is_router=True)

    def _gate(self, node: Node) -> None:
        for activated, up in both_orders(operands(node, aten.mul)):
            if not isinstance(activated, Ref) or self.users[activated.node] != [node]:
                continue
            activation = activated.node
            if activation.target is aten.silu.default:
                kind = "silu"
            elif activation.target is aten.gelu.default and activation.kwargs.get("approximate") == "tanh":
                kind = "gelu_tanh"
            else:
                continue
            source = activation.args[0]
            first, second = self._single(source, activation), self._single(up, node)
            if first and second and source.node.args == up.node.args and source.numel == up.numel:
                matrices = first.projection.matrices + second.projection.matrices
                if len(matrices) == 2 and not (first.is_router or second.is_router):
                    return self._become(node, _changed(first, matrices=matrices, gate=kind), *up.node.args)

    def _rope(self, node: Node) -> None:
        if not isinstance(attend := node.target, Attend) or not (joined := operands(node.args[0], aten.cat)):
            return
        q, k, v = joined[0]
        found = [self.rotations.undo(each, attend.head_dim) for each in (q, k)]
        if found[0] and found[1] and found[0][1] == found[1][1]:
            node.target = replace(attend, rope=found[0][1])
            unturned = [found[0][0].reshaped(*q.shape), found[1][0].reshaped(*k.shape), v]
            node.args[0].node.args = [unturned, *joined[1:]]

    def _join_siblings(self) -> None:
        """Linears that read one input, as q, k and v do, become one whose result is sliced."""
        nodes: list[Node] = []
        for _, members in itertools.groupby(_sections(self.nodes), key=lambda pair: pair[0]):
            section, groups = [node for _, node in members], dict[Any, list[Node]]()
            for node in section:
                product = node.target
                if not isinstance(product, Product) or product.is_router or product.projection.gate:
                    continue
                if not product.projection.out_dtype and all(user.is_plain for user in self.users[node]):
                    groups.setdefault(node.args[0].value, []).append(node)
            joined = {group[0]: self._joined(group) for group in groups.values() if len(group) > 1}
            nodes += (each for node in section for each in (joined.get(node), node) if each)
        self.nodes, self.users = nodes, users_of(nodes)

    def _joined(self, group: list[Node]) -> Node:
        matrices = tuple(node.target.projection.matrices[0] for node in group)
        ends = list(itertools.accumulate((matrix.outputs for matrix in matrices), initial=0))
        result = Result((self.rows, ends[-1]), torch.float32)
        whole = Node(_changed(group[0].target, matrices=matrices), group[0].args, [result])
        for node, (start, end) in zip(group, itertools.pairwise(ends), strict=True):
            node.target, node.args = aten.slice.Tensor, [whole.result(), 1, start, end]
        return whole

    def _whole_qkv(self, node: Node) -> None:
        """Slices that are joined again in their order are the tensor that they came from."""
        if isinstance(node.target, Attend) and (joined := operands(node.args[0], aten.cat)):
            pieces = [slice_of(ref) for ref in joined[0]]
            if all(pieces) and len({piece.whole.value for piece in pieces}) == 1:
                whole, starts, ends = pieces[0].whole, [p.start for p in pieces], [p.end for p in pieces]
                if starts == [0, *ends[:-1]] and self._is_rows(whole, ends[-1]):
                    node.args = [whole.reshaped(*node.args[0].shape)]

    def _norm_before(self, node: Node) -> None:
        if isinstance(node.target, Normalize) and all(
            isinstance(u.target, Product) for u in self.users[node]
        ):
            for user in self.users[node]:
                user.target, user.args = replace(user.target, norm=node.target.norm), node.args

    def _multiplier(self, node: Node) -> None:
        y, factor = operands(node, aten.mul) or NO_PAIR
        product = self._single(y, node)
        if product and isinstance(factor, float) and _is_simple(product, y.node):
            self._become(
                node, _changed(product, multiplier=product.projection.multiplier * factor), *y.node.args
            )

    def _residual(self, node: Node) -> None:
        # The later term goes first. It has the earlier one at hand, so no call has to wait.
        pairs = [
            pair for pair in both_orders(operands(node, aten.add)) if all(isinstance(x, Ref) for x in pair)
        ]
        for y, residual in reversed(pairs):
            layer = self._single(y, node, Product | ChosenExperts)
            if not layer or not self._is_rows(residual, y.shape[-1]):
                continue
            if isinstance(layer, ChosenExperts):
                has_room = len(y.node.args) == 2
            else:
                has_room = _is_simple(layer, y.node) and not layer.projection.out_dtype
            if has_room:
                return self._become(node, layer, *y.node.args, residual)


def _changed(product: Product, **changes: Any) -> Product:
    return replace(product, projection=replace(product.projection, **changes))


def _is_simple(product: Product, node: Node) -> bool:
    """Matrices whose formats differ become several ops, which take neither a multiplier nor a residual."""
    return len(product.projection.matrices) == 1 and len(node.args) == 1


def _epsilon(x: Any, factor: Any) -> float | None:
    """Returns `eps` if `factor` is `rsqrt(mean(x ** 2, -1) + eps)`."""
    power = operands(factor, aten.pow)
    total, *_ = power if power and power[1] == -0.5 else operands(factor, aten.rsqrt) or [None]
    mean, eps = operands(total, aten.add) or NO_PAIR
    squares, axes, *_ = (operands(mean, aten.mean) or []) + list(NO_PAIR)
    if not isinstance(x, Ref) or not isinstance(eps, float) or not squares:
        return None
    base, exponent = operands(squares, aten.pow) or NO_PAIR
    is_square = exponent == 2 and base.value == x.value and squares.shape[-1] == x.shape[-1]
    by_row = axes in ([-1], [len(squares.shape) - 1]) and factor.shape[-1] == 1
    return eps if is_square and by_row and math.isfinite(eps) and eps > 0 else None


def _sections(nodes: list[Node]) -> Iterator[tuple[int, Node]]:
    section = 0
    for node in nodes:
        yield section, node
        section += isinstance(node.target, Boundary)
