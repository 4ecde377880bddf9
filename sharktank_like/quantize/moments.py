"""The second moments of the inputs that a matrix saw. They say what an error in its weights would cost."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

#: A token's input is scaled down to at most this many times the median length in its sequence.
_OUTLIER_LIMIT = 3.0
#: An expert may see few tokens, so it also gets the mean of all experts, worth this many tokens an input.
_SHARED_TOKENS = 0.5
_SHARED_TOKENS_FOR_SQUARES = 32
_FLOOR = 0.1


@dataclass(frozen=True)
class Moments:
    """Each tensor has an entry for each expert of a stack. A plain matrix counts as one expert."""

    #: This is the sum of `x xᵀ`, as `[experts, inputs, inputs]`, or only its diagonal.
    products: Tensor
    tokens: Tensor

    @property
    def is_diagonal(self) -> bool:
        return self.products.ndim == 2

    def of_rows(self, span: slice, outputs: int) -> Moments:
        """Returns those of the experts that have these rows, among the `outputs` rows of all."""
        each = outputs // len(self.products)
        experts = slice(span.start // each, -(-span.stop // each))
        return Moments(self.products[experts], self.tokens[experts])

    def of_columns(self, order: Tensor) -> Moments:
        products = self.products[:, order]
        return Moments(products if self.is_diagonal else products[:, :, order], self.tokens)

    def mean_squares(self) -> Tensor:
        """Returns diagonal moments relative to their mean. A floor keeps a quiet input from being ignored."""
        relative = self.products / self.products.mean(1, keepdim=True)
        return relative.nan_to_num_(1, 1) + _FLOOR

    def output_energy(self, rows: Tensor) -> float:
        """Returns the sum of the squares of what `rows` give on those inputs."""
        by_expert = rows.unflatten(0, (len(self.products), -1))
        return max(0.0, (torch.bmm(by_expert, self.products) * by_expert).sum().item())


class Tally:
    """Sums up the inputs of a matrix."""

    def __init__(self, experts: int, inputs: int, diagonal: bool, device: torch.device) -> None:
        self._sums = torch.zeros((experts, inputs) if diagonal else (experts, inputs, inputs), device=device)
        self._tokens = [0] * experts

    def add(self, x: Tensor, expert: int = 0) -> None:
        # A few tokens, the first above all, are so large that rounding would serve only them.
        lengths = x.norm(dim=1, keepdim=True).clamp(min=1e-20)
        x, sums = x * (_OUTLIER_LIMIT * lengths.median() / lengths).clamp(max=1), self._sums[expert]
        if sums.ndim == 1:
            sums += x.square().sum(0)
        else:
            sums.addmm_(x.T, x)
        self._tokens[expert] += len(x)

    @functools.cached_property
    def moments(self) -> Moments:
        """Nothing may be added afterwards."""
        sums, tokens = self._sums, torch.tensor(self._tokens, device=self._sums.device).float()
        if len(sums) > 1:
            shared = _SHARED_TOKENS_FOR_SQUARES if sums.ndim == 2 else _SHARED_TOKENS * sums.shape[1]
            sums += sums.sum(0) * (shared / max(1, sum(self._tokens)))
            tokens += shared
        return Moments(sums, tokens.clamp(min=1))
