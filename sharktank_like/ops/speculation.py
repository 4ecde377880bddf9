"""Accepting proposed tokens on the device, so that the next step need not wait for the host."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..tensors import Dim, TensorType
from .base import Op


@dataclass(frozen=True)
class Accept(Op, name="accept"):
    """Corrects integers that the host wrote as if no proposal would be accepted.

    Output `i` of a step drew `tokens[i]`, and `proposals[i]` was proposed in its place, or is -1. A value's
    source is the first output of its sequence, or -1 if it depends on none. The value moves away from zero by
    the number of proposals that match from there on. So a position grows, and `~i` names a later output.
    Both lists must go on for `most` places after any source.
    """

    most: int = 15

    def inputs(self) -> dict[str, TensorType]:
        dims = {"values": "values", "sources": "values", "proposals": "proposals", "tokens": "tokens"}
        return {name: TensorType((Dim(dim),), "i32") for name, dim in dims.items()}

    def outputs(self) -> dict[str, TensorType]:
        return {"out": TensorType((Dim("values"),), "i32")}

    def reference(self, values: Tensor, sources: Tensor, proposals: Tensor, tokens: Tensor) -> Tensor:
        ahead = torch.arange(self.most, dtype=torch.int32, device=values.device)
        places = (sources.clamp(min=0)[:, None] + ahead).flatten()
        proposed, drawn = (each.index_select(0, places).view(-1, self.most) for each in (proposals, tokens))
        matches = (proposed == drawn) & (proposed >= 0) & (sources[:, None] >= 0)
        accepted = torch.where(matches, self.most, ahead).amin(1)
        return torch.where(values < 0, values - accepted, values + accepted)
