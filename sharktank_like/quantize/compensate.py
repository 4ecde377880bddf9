"""Error-compensating rounding, after GPTQ (Frantar et al., 2022).

Inputs are correlated, so the weights of a row that are not yet rounded can make up for the errors of those
that are. With `e` a row's errors and `H` the mean of `x xᵀ`, the aim is a small `e H eᵀ`.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .levels import inverse
from .moments import Moments

#: The errors of this many columns are passed to later columns in one matrix product.
_BLOCK = 32
_LEAST_DAMPING, _DAMPING = 0.01, 1.5
#: Each weight is rounded again this many times, once the errors of all the others are known.
#: An expert's moments are rougher, and a second sweep would gain it under 2%.
_SWEEPS, _EXPERTS_SWEEPS = 2, 1
#: This many scales are tried for each row.
_SCALES = 8
#: It rounds column `k` of every expert, given as `[experts, 1, rows]`.
_ToGrid = Callable[[int, Tensor], Tensor]


class Compensator:
    """Rounds the rows of a matrix that saw `moments`. The experts of a stack go through it side by side."""

    def __init__(self, moments: Moments) -> None:
        energy = moments.products.diagonal(0, 1, 2)
        # The largest inputs go first, as they have the most to gain.
        self._order = energy.argsort(descending=True, stable=True)
        backwards = self._order.flip(1)
        damped = torch.stack([each[i][:, i] for each, i in zip(moments.products, backwards, strict=True)])
        # Few tokens show correlations that are only chance. Damping trusts them less.
        damping = _LEAST_DAMPING + _DAMPING * energy.shape[1] / moments.tokens[:, None]
        diagonal = (
            damped.diagonal(0, 1, 2).mul_(1 + damping).add_(1e-6 * energy.mean(1, True) + 1e-20).clone()
        )
        factor = torch.linalg.cholesky(damped)
        pivots = factor.diagonal(0, 1, 2).clone()
        #: This is what an error in each column costs after later columns have made up for it.
        self.costs = pivots.square().gather(1, backwards.argsort())
        #: Element `[k, j]` says how far column k should move for each unit of error in column j.
        self._pull = damped.div_(diagonal[..., None]).flip(1, 2)
        #: Element `[k, j]` says how much of the error of column j is added to the later column k.
        self._feedback = factor.div_(pivots[:, None]).flip(1, 2).mT.contiguous()

    def best_scales(self, rows: Tensor, least: Tensor, nearest: Callable[[Tensor], Tensor]) -> Tensor:
        """Chooses each row's scale, from `least` to twice that, so its grid suits the weights that matter."""
        ladder = 2 ** (torch.arange(_SCALES, device=rows.device) / _SCALES)
        candidates = (least.to(rows.device).float() * ladder).to(least.dtype)
        errors = ((nearest(rows / s).mul_(s) - rows).square_() for s in candidates.split(1, 1))
        costs = [torch.bmm(self._by_expert(each), self.costs[..., None]).flatten() for each in errors]
        return candidates.gather(1, torch.stack(costs, 1).nan_to_num(torch.inf).argmin(1, keepdim=True))

    def round(self, rows: Tensor, nearest: Callable[[Tensor], Tensor], steps: Tensor | None = None) -> Tensor:
        """Rounds `rows` to the grid of `nearest`, or to that grid times each weight's `steps`."""
        columns = self._columns(rows)
        to_grid: _ToGrid = lambda k, column: nearest(column)  # noqa: E731
        if steps is not None:
            by_column = self._columns(steps)
            times, over = by_column.split(1, 1), inverse(by_column).split(1, 1)
            to_grid = lambda k, column: nearest(column.mul_(over[k])).mul_(times[k])  # noqa: E731
        # The first pass is a sweep in which a column feels only those before it.
        rounded, errors = columns, torch.zeros_like(columns)
        for sweep in range(1 + (_SWEEPS if len(columns) == 1 else _EXPERTS_SWEEPS)):
            for start in range(0, rounded.shape[1], _BLOCK):
                block = slice(start, start + _BLOCK)
                pull, felt = (self._pull, slice(None)) if sweep else (self._feedback, slice(start))
                targets = torch.baddbmm(rounded[:, block], pull[:, block, felt], errors[:, felt])
                moved = _settle(rounded[:, block], targets, pull[:, block, block], start, to_grid)
                rounded[:, block], errors[:, block] = targets, errors[:, block] + moved
        places = self._order.argsort()
        return torch.cat([each[i].T for each, i in zip(rounded, places, strict=True)])

    def _by_expert(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (len(self._order), -1))

    def _columns(self, rows: Tensor) -> Tensor:
        """Returns `[experts, columns, rows]`, with the columns in their order of rounding."""
        pairs = zip(self._by_expert(rows), self._order, strict=True)
        return torch.stack([each.T.contiguous()[order] for each, order in pairs])


def _settle(before: Tensor, targets: Tensor, pull: Tensor, start: int, to_grid: _ToGrid) -> Tensor:
    """Rounds a block of `targets` in place, one column after another. Returns how far each has moved."""
    moved = torch.empty_like(targets)
    columns = zip(*(each.split(1, 1) for each in (before, targets, pull, moved)), strict=True)
    for i, (old, target, own_pull, move) in enumerate(columns):
        target.copy_(to_grid(start + i, target.baddbmm_(own_pull[..., :i], moved[:, :i]) if i else target))
        torch.sub(old, target, out=move)
    return moved
