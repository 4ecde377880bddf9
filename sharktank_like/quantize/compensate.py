"""Error-compensating rounding, after GPTQ (Frantar et al., 2022).

Inputs are correlated, so the weights of a row that are not yet rounded can make up for the errors of those
that are. With `e` a row's errors and `H` the mean of `x xᵀ`, the aim is a small `e H eᵀ`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

#: The errors of this many columns are passed to later columns in one matrix product.
_BLOCK = 128
_LEAST_DAMPING, _DAMPING = 0.01, 1.5
#: Each weight is rounded again this many times, once the errors of all the others are known.
_SWEEPS = 2
#: This many scales are tried for each row.
_SCALES = 8


@dataclass(frozen=True)
class Moments:
    """The sum of `x xᵀ` over the inputs that a matrix saw."""

    products: Tensor
    tokens: int

    def output_energy(self, rows: Tensor) -> float:
        """Returns the sum of the squares of what `rows` give on those inputs."""
        return max(0.0, ((rows @ self.products) * rows).sum().item())


class Compensator:
    """Rounds the rows of a matrix that saw `moments`."""

    def __init__(self, moments: Moments) -> None:
        energy = moments.products.diagonal()
        # The largest inputs go first, as they have the most to gain.
        self._order = energy.argsort(descending=True, stable=True)
        backwards = self._order.flip(0)
        damped = moments.products[backwards][:, backwards]
        # Few tokens show correlations that are only chance. Damping trusts them less.
        damping = _LEAST_DAMPING + _DAMPING * len(energy) / moments.tokens
        damped.diagonal().mul_(1 + damping).add_(1e-6 * energy.mean() + 1e-20)
        factor = torch.linalg.cholesky(damped)
        #: This is what an error in each column costs after later columns have made up for it.
        self.costs = factor.diagonal().square()[backwards.argsort()]
        #: Element `[k, j]` says how far column k should move for each unit of error in column j.
        self._pull = damped.div_(damped.diagonal().clone()[:, None]).flip(0, 1)
        #: Element `[k, j]` says how much of the error of column j is added to the later column k.
        self._feedback = factor.div_(factor.diagonal().clone()).flip(0, 1).T.contiguous()

    def best_scales(self, rows: Tensor, least: Tensor, nearest: Callable[[Tensor], Tensor]) -> Tensor:
        """Chooses each row's scale, from `least` to twice that, so its grid suits the weights that matter."""
        candidates = (least.float() * 2 ** (torch.arange(_SCALES) / _SCALES)).to(least.dtype)
        costs = [(nearest(rows / s).mul_(s) - rows).square_() @ self.costs for s in candidates.split(1, 1)]
        return candidates.gather(1, torch.stack(costs, 1).nan_to_num(torch.inf).argmin(1, keepdim=True))

    def round(self, rows: Tensor, nearest: Callable[[Tensor], Tensor], steps: Tensor | None = None) -> Tensor:
        """Rounds `rows` to the grid of `nearest`, or to that grid times each weight's `steps`."""
        columns = rows.T[self._order].contiguous()
        by_column = None if steps is None else steps.T[self._order].contiguous()

        def to_grid(k: int, column: Tensor) -> Tensor:
            return nearest(column) if by_column is None else nearest(column / by_column[k]).mul_(by_column[k])

        rounded, errors = torch.empty_like(columns), torch.empty_like(columns)
        for start in range(0, len(columns), _BLOCK):
            block = slice(start, start + _BLOCK)
            targets = torch.addmm(columns[block], self._feedback[block, :start], errors[:start])
            for k, target in enumerate(targets, start):
                rounded[k] = to_grid(k, target.addmv_(errors[start:k].T, self._feedback[k, start:k]))
                torch.sub(columns[k], rounded[k], out=errors[k])
        for _ in range(_SWEEPS):
            self._sweep(rounded, errors, to_grid)
        return rounded[self._order.argsort()].T

    def _sweep(self, rounded: Tensor, errors: Tensor, to_grid: Callable[[int, Tensor], Tensor]) -> None:
        """Moves each column in turn to the codes that are best while the others stay."""
        for start in range(0, len(rounded), _BLOCK):
            block = slice(start, start + _BLOCK)
            targets = torch.addmm(rounded[block], self._pull[block], errors)
            before, moved = rounded[block].clone(), torch.empty_like(targets)
            for i, (target, pull) in enumerate(zip(targets, self._pull[block, block], strict=True)):
                rounded[start + i] = to_grid(start + i, target.addmv_(moved[:i].T, pull[:i]))
                torch.sub(before[i], rounded[start + i], out=moved[i])
            errors[block] += moved
