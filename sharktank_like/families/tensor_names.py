"""Renames and splits a checkpoint's tensors without loading them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch

from tank_runtime.errors import OptionError, SourceError

from ..tensors import DTYPES, LazyTensor, TensorType

Tensors = dict[str, LazyTensor]


def in_blocks(modules: Mapping[str, str]) -> dict[str, str]:
    """Turns the names of modules within a block, ours and the checkpoint's, into whole names."""
    return {f"blk.{{}}.{ours}": f"model.layers.{{}}.{theirs}" for ours, theirs in modules.items()}


def renamed(tensors: Tensors, spellings: Mapping[str, str]) -> Tensors:
    """Replaces each key of `spellings` in the tensors' names with its value.

    If the new name is taken, the tensor keeps its old one, so that it is reported as unused.
    """
    result: Tensors = {}
    for name, tensor in tensors.items():
        new = next((name.replace(old, new) for old, new in spellings.items() if old in name), name)
        result[name if new in tensors or new in result else new] = tensor
    return result


def split_fused(tensors: Tensors, fused: Mapping[str, Mapping[str, int]]) -> Tensors:
    """Splits fused modules and their scales. `fused` maps each module to its linears' names and outputs."""
    result: Tensors = {}
    for name, tensor in tensors.items():
        pieces = {name: tensor}
        if module := next((module for module in fused if f".{module}." in name), None):
            names = [name.replace(module, part) for part in fused[module]]
            pieces = dict(zip(names, _split(name, tensor, list(fused[module].values())), strict=True))
        if repeated := pieces.keys() & result.keys():
            raise SourceError(f"The checkpoint holds {min(repeated)} both alone and in a fused tensor.")
        result |= pieces
    return result


def join_fused(tensors: Tensors, fused: Mapping[str, Sequence[str]]) -> Tensors:
    """Undoes `split_fused`, for tensors that all have a row for each output."""
    result: Tensors = {}
    for name, tensor in tensors.items():
        module, own = next(((m, p) for m in fused for p in fused[m] if f".{p}." in name), (None, None))
        if module is None:
            result[name] = tensor
            continue
        whole, names = (
            name.replace(f".{own}.", f".{module}."),
            [name.replace(f".{own}.", f".{p}.") for p in fused[module]],
        )
        if set(names) - tensors.keys():
            raise OptionError(
                f"{whole.rpartition('.')[0]} is one matrix in a checkpoint, so its parts must have one "
                "format. Quantize all of them or none."
            )
        result[whole] = _below_each_other([tensors[each] for each in names])
    return result


def _below_each_other(parts: list[LazyTensor]) -> LazyTensor:
    dtype = parts[0].type.dtype if len({part.type.dtype for part in parts}) == 1 else "f32"
    kind = TensorType((sum(part.type.shape[0] for part in parts), *parts[0].type.shape[1:]), dtype)
    return LazyTensor(kind, lambda: torch.cat([part.load().to(DTYPES[dtype]) for part in parts]))


def with_one_taken_off(tensors: Tensors, chosen: Callable[[str], bool] = lambda name: True) -> Tensors:
    """For the norms that a checkpoint saves as their weight less one."""
    return {
        name: tensor.map(lambda weight: weight.float() - 1, "f32")
        if name.endswith("norm.weight") and chosen(name)
        else tensor
        for name, tensor in tensors.items()
    }


def _split(name: str, tensor: LazyTensor, rows: list[int]) -> list[LazyTensor]:
    """A weight has a row for each output. A scale may instead have one in all, per linear or per block."""
    shape, is_scale = tensor.type.shape, "scale" in name.rpartition(".")[2]
    if is_scale and shape[:1] in ((), (1,)):
        return [tensor] * len(rows)
    if is_scale and shape == (len(rows),):
        sizes = [1] * len(rows)
    elif shape and shape[0] == sum(rows):
        sizes = rows
    elif is_scale and shape[0] and not any(size * shape[0] % sum(rows) for size in rows):
        sizes = [size * shape[0] // sum(rows) for size in rows]
    else:
        raise SourceError(f"{name} is {tensor.type}, which cannot be split into parts of {rows} outputs.")

    starts = itertools.accumulate(sizes, initial=0)
    return [tensor.rows(start, size) for start, size in zip(starts, sizes, strict=False)]
