"""Integers of 4 or 8 bits with a float scale for each group, around their middle or a stored zero point."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import UNQUANTIZED
from .grouped import Factor, Grouped

#: A group's largest weight is tried this many steps from the lowest code. Beyond that code it is clamped.
_REACHES = {4: (0.0, -1.0, -0.7, -0.35, 0.3, 0.6, 0.9, 1.3), 8: (1.0, 0.0, 2.0, 3.0, 4.0, 5.0)}


def name_of(bits: int, scale_dtype: str = "f16", zero_points: bool = False) -> str:
    name = f"int{bits}_zeros" if zero_points else f"int{bits}"
    return name if scale_dtype == "f16" else f"{name}_{scale_dtype}"


def _storage(bits: int, scale_dtype: str, zero_points: bool) -> Grouped:
    scale = Factor("scale", scale_dtype)
    factors = (scale, Factor("zero", "u8")) if zero_points else (scale,)
    zero = 0 if zero_points else 2 ** (bits - 1)
    return Grouped(name_of(bits, scale_dtype, zero_points), bits=bits, factors=factors, zero=zero)


STORAGES = [_storage(*choice) for choice in itertools.product((4, 8), UNQUANTIZED, (False, True))]


def nearest(steps: Tensor, bits: int) -> Tensor:
    """Rounds in place."""
    return steps.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def best_scales(rows: Tensor, bits: int, group: int, costs: Tensor | None = None) -> Tensor:
    """Returns each group's f16 scale with the least squared error.

    `costs` weighs the inputs. Without it large weights count for more, as they tend to meet large inputs.
    There is one more code below zero than above, so the sign of a scale puts the largest weight there.
    """
    padding = (0, -rows.shape[1] % group)
    groups = F.pad(rows, padding).unflatten(1, (-1, group))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    peak = torch.where(high > -low, high, low)
    if costs is None:
        weights = (groups / peak.abs().clamp(min=1e-30)).square_()
        weights += weights.mean(2, keepdim=True)
    else:
        weights = F.pad(costs, padding).view(-1, group)
    best, least = torch.ones_like(peak), torch.full_like(peak, torch.inf)
    for reach in _REACHES[bits]:
        scale = _as_half(peak / (reach - 2 ** (bits - 1)))
        errors = nearest(groups / scale, bits).mul_(scale).sub_(groups).square_()
        cost = errors.mul_(weights).sum(2, keepdim=True)
        best, least = torch.where(cost < least, scale, best), torch.fmin(cost, least)
    return torch.where(least.isfinite(), best, torch.inf)[..., 0]


def _as_half(scale: Tensor) -> Tensor:
    return scale.abs().clamp_(min=2.0**-24).half().float().copysign_(scale)
