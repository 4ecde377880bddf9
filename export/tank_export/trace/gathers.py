"""Keeps slices out of the ops that gather, where IREE reads the wrong elements on CUDA and ROCm.

IREE fuses `x[:, :4]` into a gather from it, and its code for those GPUs then takes the rows to be 4 apart.
It lowers `flip`, upsampling and more to gathers too, so this file lists the ops that are known not to be.
"""

from __future__ import annotations

import functools

import torch
from iree.compiler import ir

from .builtin import from_builtin, new, sizes_of, to_builtin

#: These read only their first operand by index.
_GATHERS = {"embedding", "gather", "index", "index_select", "index_put", "_unsafe_index"}
_SLICES = {"slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "constant_pad_nd"}
#: Like pointwise ops and reductions, these neither gather nor slice.
_PLAIN = {
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute"),
    *("transpose", "t", "numpy_T", "to", "_to_copy", "contiguous", "detach", "alias", "cat", "stack"),
    *("linear", "matmul", "mm", "bmm", "addmm", "convolution", "softmax", "_softmax", "_log_softmax"),
    *("size", "numel", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"),
}


def isolate_gathers(function: ir.OpView) -> None:
    """Clones whatever may be fused with a slice before it is gathered from, or passed to or from an op.

    IREE fuses nothing across a clone, and drops it later.
    """
    doubtful: set[ir.Value] = set()
    for op in list(function.regions[0].blocks[0]):
        name = op.operation.name
        aten = name.split(".")[2] if name.startswith("torch.aten.") else None
        operands = list(op.operands)[: 1 if aten in _GATHERS else None]
        if aten in _SLICES:
            doubtful.update(op.results)
        elif _is_plain(aten) if aten else not _leaves_function(op):
            doubtful.update(op.results if doubtful.intersection(operands) else ())
        else:
            for i, operand in enumerate(operands):
                if operand in doubtful and sizes_of(operand.type):
                    with function.context, ir.InsertionPoint(op), op.location:
                        op.operands[i] = _clone(operand)
            # Some of these, such as `roll`, are lowered to slices.
            doubtful.update(op.results if aten and aten not in _GATHERS else ())


def _leaves_function(op: ir.OpView) -> bool:
    """An op is still a `torch.operator` here, which takes its operands as a list."""
    if op.operation.name == "torch.prim.ListConstruct":
        return any(use.owner.operation.name == "torch.operator" for use in op.result.uses)
    return op.operation.name == "func.return"


@functools.cache
def _is_plain(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    tags = (
        {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
        if packet
        else set()
    )
    return name in _PLAIN or not tags.isdisjoint((torch.Tag.pointwise, torch.Tag.reduction))


def _clone(tensor: ir.Value) -> ir.Value:
    source, index = to_builtin(tensor), ir.IndexType.get()
    axes = (axis for axis, size in enumerate(sizes_of(tensor.type)) if size == "?")
    constants = (new("arith.constant", index, value=ir.IntegerAttr.get(index, axis)) for axis in axes)
    sizes = [new("tensor.dim", index, source, axis) for axis in constants]
    return from_builtin(new("flow.tensor.clone", source.type, source, *sizes), tensor.type)
