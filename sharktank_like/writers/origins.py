"""Finds where the rows and columns of a file's matrices come from, however a family rearranges them.

The rearrangement runs on matrices that hold the numbers of their own rows, and then those of their columns.
A matrix that was only moved about can keep its codes, and use what calibration saw of its inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..families.tensor_names import Tensors
from ..tensor_names import WEIGHT
from ..tensors import LazyTensor, TensorType


class Origin(NamedTuple):
    """These `matrices` of the checkpoint, one below the other. An order of None changes nothing."""

    matrices: tuple[str, ...]
    rows: Tensor | None = None
    columns: Tensor | None = None


class Origins:
    def __init__(
        self, arrange: Callable[[Tensors], Tensors], tensors: Tensors, shapes: Mapping[str, tuple[int, int]]
    ) -> None:
        self._shapes, self._axis = shapes, 0
        #: These are the matrices that have been read, each with the number of its first row.
        self._read: dict[str, int] = {}
        numbered = {
            name + WEIGHT: LazyTensor(TensorType(shape, "f32"), functools.partial(self._numbers, name))
            for name, shape in shapes.items()
        }
        self._untouched = {id(tensor): key.removesuffix(WEIGHT) for key, tensor in numbered.items()}
        self._numbered, self._arranged = numbered, arrange(tensors | numbered)
        self.of = functools.cache(self._trace)

    def _trace(self, name: str) -> Origin | None:
        """Returns None for a tensor that is not just whole matrices in another order."""
        tensor = self._arranged[name]
        if matrix := self._untouched.get(id(tensor)):
            return Origin((matrix,))
        if len(tensor.type.shape) != 2:
            return None
        self._read, orders = {}, []
        for self._axis in (0, 1):
            numbers = tensor.load().movedim(self._axis, 0)
            order, plain = numbers[:, 0], torch.arange(len(numbers)).float()
            if not (order.sort().values.equal(plain) and numbers.equal(order[:, None].expand_as(numbers))):
                return None
            orders.append(None if order.equal(plain) else order.long())
        shapes = [self._shapes[matrix] for matrix in self._read]
        whole = {(sum(rows for rows, _ in shapes), inputs) for _, inputs in shapes} == {tensor.type.shape}
        return Origin(tuple(self._read), *orders) if whole else None

    def _numbers(self, name: str) -> Tensor:
        rows, inputs = self._shapes[name]
        first = self._read.setdefault(name, sum(self._shapes[other][0] for other in self._read))
        numbers = torch.arange(inputs) if self._axis else torch.arange(first, first + rows)[:, None]
        return numbers.float().expand(rows, inputs)
