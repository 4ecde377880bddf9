"""Reads a checkpoint's matrix in any format, some rows at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..formats import WeightFormat
from ..formats.grouped import TILE
from ..model.checkpoint import Checkpoint
from ..tensor_names import CODES, INPUT_SCALE, ORDER, SCALE, WEIGHT
from ..tensors import DTYPES, LazyTensor, TensorType
from . import ranges

#: Each call goes through a matrix once. It yields slices of that many rows, with their values in f32.
Chunks = Callable[[int], Iterator[tuple[slice, Tensor]]]
#: Matrices are converted to f32 about this many elements at a time, which a CPU's cache holds.
CHUNK = 2**18


def chunked(codes: Tensor, scale: Tensor | None, form: WeightFormat, shape: tuple[int, ...]) -> Chunks:
    """Reads a matrix that is stored in `form`. The slices grow to whole tiles and blocks."""
    outputs, height = shape[0], form.output_multiple

    def chunks(rows: int) -> Iterator[tuple[slice, Tensor]]:
        step = math.lcm(rows, height, TILE)
        for start in range(0, outputs, step):
            span, shared = slice(start, start + step), slice(start // height, (start + step) // height)
            own = scale[shared] if scale is not None and scale.ndim else scale
            yield span, form.dequantize(codes[shared if form.group else span], own)[: outputs - start]

    return chunks


def rows_in(size: int, inputs: int, unit: int = TILE) -> int:
    """Returns how many rows hold about `size` values, as a multiple of `unit`."""
    return max(1, size // (inputs * unit)) * unit


def read_matrix(checkpoint: Checkpoint, name: str) -> Chunks:
    form, tensors = checkpoint.weight_format(name), checkpoint.tensors
    shape = checkpoint.config.matrices()[name]
    if form.scaling == "none":
        return chunked(tensors[name + WEIGHT].load(), None, form, shape)
    chunks = chunked(tensors[name + CODES].load(), tensors[name + SCALE].load(), form, shape)
    if not form.reordered:
        return chunks
    columns = tensors[name + ORDER].load().view(-1, shape[1]).argsort()
    expert = torch.arange(shape[0]) // (shape[0] // len(columns))
    return lambda count: ((span, rows.gather(1, columns[expert[span]])) for span, rows in chunks(count))


def without(checkpoint: Checkpoint, names: Iterable[str]) -> Checkpoint:
    """Takes away the weights of the matrices `names`, for the caller to put others in their place."""
    gone = set(names)
    keys = {name + suffix for name in gone for suffix in (WEIGHT, CODES, SCALE, INPUT_SCALE, ORDER)}
    return replace(
        checkpoint,
        tensors={key: tensor for key, tensor in checkpoint.tensors.items() if key not in keys},
        formats={name: form for name, form in checkpoint.formats.items() if name not in gone},
        errors={name: error for name, error in checkpoint.errors.items() if name not in gone},
    )


def dequantize(checkpoint: Checkpoint, dtype: str, names: Iterable[str] | None = None) -> Checkpoint:
    """Stores every quantized matrix, or only those among `names`, unquantized in `dtype`."""
    shapes = checkpoint.config.matrices()
    chosen = [name for name in (shapes if names is None else names) if name in checkpoint.formats]
    widened = {
        name + WEIGHT: LazyTensor(
            TensorType(shapes[name], dtype), functools.partial(_dequantized, checkpoint, name, dtype)
        )
        for name in chosen
    }
    rest = without(checkpoint, chosen)
    return rest.with_tensors(rest.tensors | widened)


def for_running(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the model with plain matrices, which are all that a `ProductWatcher` can see."""
    return dequantize(checkpoint, "f32" if checkpoint.dtype == "f32" else "bf16")


def _dequantized(checkpoint: Checkpoint, name: str, dtype: str) -> Tensor:
    matrix = torch.empty(checkpoint.config.matrices()[name], dtype=DTYPES[dtype])
    check = ranges.f16_check(name + WEIGHT)
    for span, rows in read_matrix(checkpoint, name)(rows_in(CHUNK, matrix.shape[1])):
        matrix[span] = rows
        if dtype == "f16":
            check.add(rows, matrix[span])
    check.finish()
    return matrix
