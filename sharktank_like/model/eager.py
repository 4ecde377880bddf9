"""Runs a `Transformer` on plain token lists, with no compiler."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..layers import Step
from .transformer import Transformer


def sequence_step(
    tokens: Sequence[int], pages: Sequence[int], pools: list[Tensor], start: int = 0, parts: int = 1
) -> Step:
    """Returns the step that feeds one sequence's `tokens`, the first at position `start`.

    `parts` is the number of parts in a page, as the model's layout gives it.
    """
    rows = [(token, start + i, 0, -1, start + len(tokens)) for i, token in enumerate(tokens)]
    listed = [page * parts + part for page in pages for part in range(parts)]
    table, page_list = (
        torch.tensor(each, dtype=torch.int32, device=pools[0].device) for each in (rows, listed)
    )
    return Step(table, page_list, pools)


def fresh_step(model: Transformer, tokens: Sequence[int], device: torch.device | str = "cpu") -> Step:
    """Returns the step that feeds a whole sequence into pools of its own."""
    pages = -(-len(tokens) // model.numerics.page_size)
    return sequence_step(
        tokens, range(1, pages + 1), model.new_pools(pages + 1, device), 0, model.layout.parts
    )


@torch.no_grad()
def logits(model: Transformer, tokens: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
    """Returns the logits of every position, as `[len(tokens), vocab]` in f32."""
    return model.forward(fresh_step(model, tokens, device))
