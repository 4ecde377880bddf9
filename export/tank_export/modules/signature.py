"""What an exported module takes and returns, for the runtime to check its inputs against."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tank_runtime.bundle.signature import Argument, Signature, Size, evaluate
from tank_runtime.errors import CompileError, RequestError

aten = torch.ops.aten
DTYPE_NAMES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
#: The result of each of these ops has all of its first operand's values, and no others.
_REARRANGING = {
    *(aten.view, aten._unsafe_view, aten.reshape, aten.flatten, aten.squeeze, aten.unsqueeze, aten.expand),
    *(aten.transpose, aten.permute, aten.t, aten.clone, aten.contiguous, aten.alias, aten._to_copy, aten.to),
}


def dtype_name(dtype: torch.dtype, what: str) -> str:
    if dtype not in DTYPE_NAMES:
        raise CompileError(f"{what} is {dtype}, which tank does not compile. Convert it, as with `.float()`.")
    return DTYPE_NAMES[dtype]


def input_nodes(program: ExportedProgram) -> list[Node]:
    """Returns the tensors among the arguments. Anything else is a constant of the program."""
    names = set(program.graph_signature.user_inputs)
    nodes = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    for node in nodes:
        if isinstance(node.meta.get("val"), torch.SymInt):
            raise CompileError(f"The argument {node.name} is a dynamic integer. Pass it as a tensor.")
    return [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]


def output_nodes(program: ExportedProgram) -> list[Node]:
    results = [result for result in program.graph.output_node().args[0] if result is not None]  # type: ignore[union-attr]
    if not results or not all(isinstance(r, Node) and torch.is_tensor(r.meta["val"]) for r in results):
        raise CompileError("The module must return tensors, alone or in tuples, lists or dicts.")
    return results  # type: ignore[return-value]


def read_signature(program: ExportedProgram) -> Signature:
    inputs, sizes = input_nodes(program), {}
    symbols: dict[sympy.Symbol, sympy.Symbol] = {}
    for node in inputs:
        for axis, size in enumerate(node.meta["val"].shape):
            for symbol in _expression(size).free_symbols - symbols.keys():
                declared = _declared_name(size.node.shape_env, symbol)
                name = declared or f"{node.name}_{axis}"
                symbols[symbol], bounds = sympy.Symbol(name), program.range_constraints[symbol]
                # torch traces as if an undeclared size were at least 2, and then lets it be 1.
                least = max(1, int(bounds.lower)) if declared or bounds.lower > 2 else 1
                sizes[name] = Size(least, int(bounds.upper) if bounds.upper < 2**62 else None)

    def spelled(size: sympy.Basic) -> int | str:
        if size.is_number:
            return int(size)
        return _spell(size, symbols) if size.free_symbols <= symbols.keys() else "?"

    def argument(name: str, node: Node) -> Argument:
        rows = min((rows for _, rows in _embeddings(node)), default=None) if node in inputs else None
        shape = tuple(spelled(_expression(size)) for size in node.meta["val"].shape)
        return Argument(name, dtype_name(node.meta["val"].dtype, name), shape, rows)

    asserted = program.graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
    claims = [_expression(node.args[0].meta["val"]) for node in asserted if isinstance(node.args[0], Node)]
    conditions = [_spell(c, symbols) for c in claims if c.free_symbols and c.free_symbols <= symbols.keys()]
    return Signature(
        inputs=tuple(argument(node.name, node) for node in inputs),
        outputs=tuple(argument(f"output{i}", node) for i, node in enumerate(output_nodes(program))),
        sizes=sizes,
        conditions=_checkable(conditions, sizes),
        returns_tuple=not program.call_spec.out_spec.is_leaf(),
    )


def with_assumptions(signature: Signature, traced: ExportedProgram) -> Signature:
    """Adds what the ops' decompositions assumed, such as that a pooling's windows divide a size."""
    names = {name: sympy.Symbol(name, integer=True, positive=True) for name in signature.sizes}
    pairs = [
        (size, sympy.sympify(declared, names))
        for node, argument in zip(input_nodes(traced), signature.inputs, strict=True)
        for size, declared in zip(node.meta["val"].shape, argument.shape, strict=True)
    ]
    claims = [sympy.Eq(_expression(size), declared) for size, declared in pairs]
    symbolic = [(size.node, declared) for size, declared in pairs if isinstance(size, torch.SymInt)]
    for shape_env in {node.shape_env for node, _ in symbolic}:
        asserts = itertools.chain(shape_env.guards, *shape_env.deferred_runtime_asserts.values())
        claims += [shape_env.replace(each.expr) for each in asserts]
    known = {node.expr: declared for node, declared in reversed(symbolic) if node.expr.is_symbol}
    symbols = {symbol: symbol for symbol in names.values()}
    conditions = [
        _spell(claim, symbols)
        for claim in (claim.xreplace(known) for claim in claims)
        if claim.free_symbols and claim.free_symbols <= symbols.keys() and not _only_chooses(claim)
    ]
    conditions = [*signature.conditions, *conditions]
    return dataclasses.replace(signature, conditions=_checkable(conditions, signature.sizes))


def _only_chooses(claim: sympy.Basic) -> bool:
    """A `!=` rules out a shortcut, as for a size of 1. A threshold in floats picks the faster algorithm."""
    return isinstance(claim, sympy.Ne) or (claim.has(sympy.Float) and not isinstance(claim, sympy.Eq))


def _checkable(conditions: Sequence[str], sizes: Mapping[str, Size]) -> tuple[str, ...]:
    for condition in conditions:
        try:
            evaluate(condition, dict.fromkeys(sizes, 2))
        except RequestError:
            raise CompileError(f"The module holds only if {condition}. Make those sizes static.") from None
    return tuple(dict.fromkeys(conditions))


def _expression(value: Any) -> sympy.Basic:
    return value.node.expr if hasattr(value, "node") else sympy.sympify(value)


def _spell(expression: sympy.Basic, symbols: dict[sympy.Symbol, sympy.Symbol]) -> str:
    """Writes an expression as Python, with the sizes' own names."""
    from torch.utils._sympy.printers import PythonPrinter

    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: sympy.Symbol) -> str:
            return symbols[symbol].name

    return Printer().doprint(expression)


def _declared_name(shape_env: Any, symbol: sympy.Symbol) -> str | None:
    """Returns the name of the user's `torch.export.Dim`, if the symbol has one."""
    sources = (source.name for source in shape_env.var_to_sources.get(symbol, ()))
    names = (shape_env.source_name_to_debug_name.get(s() if callable(s) else s, "") for s in sources)
    return next((name for name in names if name.isidentifier()), None)


def is_checked_id(node: Node, inputs: Sequence[Node]) -> bool:
    """Returns whether `node` is an embedding whose ids the runtime checks by `Argument.table_rows`."""
    return any(node is embedding for given in inputs for embedding, _ in _embeddings(given))


def _embeddings(node: Node) -> Iterator[tuple[Node, int]]:
    """Yields each embedding that looks up the values of `node`, and the length of its table."""
    for user in node.users:
        packet = getattr(user.target, "overloadpacket", None)
        if packet is aten.embedding and user.args[1] is node:
            rows = user.args[0].meta["val"].shape[0]  # type: ignore[union-attr]
            if isinstance(rows, int):
                yield user, rows
        elif packet in _REARRANGING and user.args[0] is node and user.meta["val"].dtype != torch.bool:
            yield from _embeddings(user)
