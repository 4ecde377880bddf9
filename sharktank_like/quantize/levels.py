"""The values that the codes of a format in groups stand for, before their scale, and rounding to them."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..formats import Grouped


class Levels:
    """A level is `table[code] - zero`, which is an integer in every format."""

    def __init__(self, storage: Grouped, device: torch.device) -> None:
        by_code = torch.tensor(storage.table or range(2**storage.bits), device=device).float() - storage.zero
        self.low, self.high = int(by_code.min()), int(by_code.max())
        #: The midpoints between levels are multiples of a half, so each half step has one nearest level.
        halves = torch.arange(2 * self.low, 2 * self.high + 1, device=device) / 2 + 0.25
        self._codes = (halves[:, None] - by_code).abs().argmin(1).to(torch.uint8)
        self._nearest = by_code[self._codes.long()] if storage.table else None

    def nearest(self, values: Tensor) -> Tensor:
        """Rounds in place."""
        if self._nearest is None:
            return values.round_().clamp_(self.low, self.high)
        return values.copy_(self._look_up(self._nearest, values))

    def codes(self, levels: Tensor) -> Tensor:
        """Returns the code of each level, as a byte."""
        if self.high > 127:
            return levels.to(torch.uint8)
        if self._nearest is None:
            return levels.to(torch.int8).view(torch.uint8).add_(-self.low)
        return self._look_up(self._codes, levels.clone())

    def _look_up(self, table: Tensor, values: Tensor) -> Tensor:
        places = values.sub_(self.low).mul_(2).clamp_(0, len(table) - 1).int()
        return table.index_select(0, places.flatten()).view(values.shape)


levels_of = functools.cache(Levels)


def inverse(steps: Tensor) -> Tensor:
    """Returns the reciprocals, with zero for zero. A group whose scale is zero can take any codes."""
    return steps.reciprocal().nan_to_num_(0, 0, 0)
