"""Puts ops on MLIR's builtin tensors among those of the torch dialect."""

from __future__ import annotations

import re

from iree.compiler import ir


def new(name: str, type_: str | ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    """Makes an op with one result."""
    return ir.Operation.create(name, [ir.Type.parse(str(type_))], list(operands), attributes).result


def sizes_of(type_: ir.Type) -> list[str]:
    """`!torch.vtensor<[?,4],si32>` has the sizes "?" and "4"."""
    return [size for size in str(type_).partition("[")[2].partition("]")[0].split(",") if size]


def builtin_type(type_: ir.Type) -> str:
    """`!torch.vtensor<[?,4],si32>` is `tensor<?x4xi32>`."""
    element = str(type_).partition("],")[2].removesuffix(">")
    return f"tensor<{'x'.join([*sizes_of(type_), re.sub('^[su]i', 'i', element)])}>"


def to_builtin(tensor: ir.Value) -> ir.Value:
    return new("torch_c.to_builtin_tensor", builtin_type(tensor.type), tensor)


def from_builtin(tensor: ir.Value, type_: ir.Type) -> ir.Value:
    return new("torch_c.from_builtin_tensor", type_, tensor)
