"""Lowers the views of tensors with dynamic sizes, which IREE's torch importer gets wrong.

It pairs the axes of a view by their types, in which all dynamic sizes look alike. From `[?, ?, 4, 8]` to
`[?, 32]` it takes the first `?` for the result's, and so casts the second to 1.
"""

from __future__ import annotations

import functools
import re

from iree.compiler import ir

_VIEWS = ("torch.aten.view", "torch.aten._unsafe_view", "torch.aten.reshape")


def lower_views(module: ir.Module) -> None:
    """Makes each a `tensor.reshape`, which is told every size and so has nothing to guess."""
    functions = [op for op in module.body if op.operation.name == "func.func"]
    for op in [op for function in functions for op in function.regions[0].blocks[0]]:
        if op.operation.name in _VIEWS and "?" in f"{op.operands[0].type}{op.result.type}":
            with module.context, ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(_reshape(op.operands[0], op.operands[1], op.result.type))
            op.erase()


def _reshape(tensor: ir.Value, sizes: ir.Value, result: ir.Type) -> ir.Value:
    given = list(sizes.owner.operands)
    for axis, size in enumerate(given):
        if size.owner.operation.name == "torch.constant.int" and size.owner.attributes["value"].value == -1:
            count = _new("torch.aten.numel", "!torch.int", tensor)
            divide = functools.partial(_new, "torch.aten.floordiv.int", "!torch.int")
            given[axis] = functools.reduce(divide, given[:axis] + given[axis + 1 :], count)
    elements = [_new("torch_c.to_i64", "i64", size) for size in given]
    shape = _new("tensor.from_elements", f"tensor<{len(given)}xi64>", *elements)
    source = _new("torch_c.to_builtin_tensor", _builtin(tensor.type), tensor)
    return _new(
        "torch_c.from_builtin_tensor", result, _new("tensor.reshape", _builtin(result), source, shape)
    )


def _new(name: str, type_: str | ir.Type, *operands: ir.Value) -> ir.Value:
    return ir.Operation.create(name, [ir.Type.parse(str(type_))], list(operands)).result


def _builtin(type_: ir.Type) -> str:
    """`!torch.vtensor<[?,4],si32>` is `tensor<?x4xi32>`."""
    sizes, element = str(type_).removeprefix("!torch.vtensor<[").removesuffix(">").split("],")
    return f"tensor<{'x'.join([*filter(None, sizes.split(',')), re.sub('^[su]i', 'i', element)])}>"
