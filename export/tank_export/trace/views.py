"""Lowers the views of tensors with dynamic sizes, which IREE's torch importer gets wrong.

It pairs the axes of a view by their types, in which all dynamic sizes look alike. From `[?, ?, 4, 8]` to
`[?, 32]` it takes the first `?` for the result's, and so casts the second to 1.
"""

from __future__ import annotations

import functools
import math

from iree.compiler import ir

from .builtin import builtin_type, from_builtin, new, sizes_of, to_builtin

_VIEWS = ("torch.aten.view", "torch.aten._unsafe_view", "torch.aten.reshape")


def lower_views(function: ir.OpView, but_rows: bool = False) -> None:
    """Makes each a `tensor.reshape`, which is told every size and so has nothing to guess.

    IREE fuses nothing across one, so `but_rows` spares the views that keep their one dynamic axis first.
    """
    for op in list(function.regions[0].blocks[0]):
        if op.operation.name in _VIEWS and _is_doubtful([op.operands[0].type, op.result.type], but_rows):
            with function.context, ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(_reshape(op.operands[0], op.operands[1], op.result.type))
            op.erase()


def _is_doubtful(types: list[ir.Type], but_rows: bool) -> bool:
    shapes = [sizes_of(each) for each in types]
    if not any("?" in shape for shape in shapes):
        return False
    if not but_rows or any(shape[:1] != ["?"] or "?" in shape[1:] for shape in shapes):
        return True
    return len({math.prod(map(int, shape[1:])) for shape in shapes}) > 1


def _reshape(tensor: ir.Value, sizes: ir.Value, result: ir.Type) -> ir.Value:
    given = list(sizes.owner.operands)
    for axis, size in enumerate(given):
        if size.owner.operation.name == "torch.constant.int" and size.owner.attributes["value"].value == -1:
            count = new("torch.aten.numel", "!torch.int", tensor)
            divide = functools.partial(new, "torch.aten.floordiv.int", "!torch.int")
            given[axis] = functools.reduce(divide, given[:axis] + given[axis + 1 :], count)
    elements = [new("torch_c.to_i64", "i64", size) for size in given]
    shape = new("tensor.from_elements", f"tensor<{len(given)}xi64>", *elements)
    return from_builtin(new("tensor.reshape", builtin_type(result), to_builtin(tensor), shape), result)
