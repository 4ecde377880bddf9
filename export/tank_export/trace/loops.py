"""Turns the one call that a trace holds for a `Loop` into a loop of calls."""

from __future__ import annotations

from iree.compiler import ir

from sharktank_like.ops.base import Loop


def repeat_call(call: ir.Operation, op: Loop) -> list[ir.Value]:
    """The call's last operand is the count. Returns the values that replace its results."""
    *tensors, count = call.operands
    carried = [list(op.inputs()).index(name) for name in op.outputs()]
    types = [tensors[i].type for i in carried]
    with ir.InsertionPoint(call):
        true = {"value": ir.BoolAttr.get(True)}
        go_on = ir.Operation.create("torch.constant.bool", [ir.Type.parse("!torch.bool")], [], true).result
        operands = [count, go_on, *(tensors[i] for i in carried)]
        loop = ir.Operation.create("torch.prim.Loop", types, operands, regions=1)
    block = loop.regions[0].blocks.append(count.type, *types)
    block.append(call)
    for i, argument in zip([len(tensors), *carried], block.arguments, strict=True):
        call.operands[i] = argument
    with ir.InsertionPoint(block):
        ir.Operation.create("torch.prim.Loop.condition", [], [go_on, *call.results])
    return list(loop.results)
