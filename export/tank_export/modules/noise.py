"""How far a correct program may be from eager torch.

That depends on the module: a sum may cancel, and an argmax may be a close call. So eager torch runs again
with a little more than a rounding error added to each op's result, to see how far each value moves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from sharktank_like.tensors import DTYPE_NAMES

from ..tolerances import BY_RESULT_TYPE

#: At most this relative error is added. In f32 it also covers IREE's approximations of functions.
_NOISE = {torch.float64: 2**-20, torch.float32: 2**-20, torch.float16: 2**-10, torch.bfloat16: 2**-7}


class Noisy(TorchDispatchMode):
    """Runs 2n and 2n + 1 add opposite errors, so that one of them tips a close call."""

    def __init__(self, run: int) -> None:
        super().__init__()
        self._random, self._sign = torch.Generator().manual_seed(run // 2), (-1) ** run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.topk.default and args[0].ndim:
            result = self._top(*args, **kwargs or {})
        if "empty" in func.__name__ and torch.is_tensor(result):
            return result.fill_(self._sign > 0)  # No program can match what is never written.
        return (
            result if func.is_view or func._schema.is_mutable else tree_map_only(Tensor, self.perturb, result)
        )

    def _top(self, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        """torch leaves the order of ties open. Here the first wins, or the last."""
        values, places = (x if self._sign > 0 else x.flip(dim)).sort(stable=True, dim=dim, descending=largest)
        places = places if self._sign > 0 else x.shape[dim] - 1 - places
        return values.narrow(dim, 0, k).contiguous(), places.narrow(dim, 0, k).contiguous()

    def perturb(self, x: Tensor) -> Tensor:
        if x.dtype not in _NOISE or x.layout != torch.strided:
            return x
        draws = torch.empty(x.shape, dtype=torch.float32, device="cpu").uniform_(
            -1, 1, generator=self._random
        )
        moved = x * draws.mul_(self._sign * _NOISE[x.dtype]).add_(1).to(x.device)
        # Small integers are exact: they are masks, counts and positions.
        exact = (x == x.round()) & (x.abs() < 0.5 / torch.finfo(x.dtype).eps)
        return torch.empty_like(x).copy_(torch.where(exact, x, moved))


def allowance(wanted: Tensor, noisy: Sequence[Tensor], floor: float) -> tuple[Tensor, int]:
    """Returns how far each value may be off, and how many may exceed that. `floor` is a relative error."""
    moved = torch.zeros(wanted.shape)
    for other in noisy:
        same = (other == wanted) | (other.isnan() & wanted.isnan())
        distance = (other.float() - wanted.float()).abs() if wanted.is_floating_point() else moved + torch.inf
        moved = torch.maximum(moved, torch.where(same, 0, distance.nan_to_num(torch.inf, torch.inf)))
    if not wanted.is_floating_point() or not wanted.numel():
        return moved, int(moved.count_nonzero()) // 16
    size = wanted.float().abs().nan_to_num(0, 0)
    typical = size[size > 0].median().nan_to_num(0)
    tolerance = max(floor, BY_RESULT_TYPE[DTYPE_NAMES[wanted.dtype]])
    plain = tolerance * size + tolerance * typical + torch.finfo(wanted.dtype).tiny
    spread = moved.nan_to_num(0, 0).double().square().mean().sqrt()
    return plain + 2 * moved + 3 * spread, int((moved > plain + 3 * spread).sum()) // 16
