"""Chooses the scales, and the minima, of a format in groups.

Each group tries several values that its format can store, and keeps those with the least weighted error.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import CODED, Grouped
from ..tensors import DTYPES
from .levels import inverse, levels_of

#: A group's largest weight is tried at these levels. Beyond the last level it is clamped.
#: Integers have one more level below zero than above, so the sign of a scale puts that weight there.
_REACHES: dict[int | str, tuple[float, ...]] = {
    3: (-4, -4.9, -4.6, -4.3, -3.7, -3.4, -3.1, -2.8),
    4: (-8, -9, -8.65, -8.3, -7.7, -7.4, -7.1, -6.75),
    5: (-16, -16.8, -16.4, -15.7, -15.4, -15.1, -14.8, -14.5, -14.1),
    6: (-32, -32.6, -32.3, -31.7, -31.4, -31.1, -30.8, -30.5, -30.2, -29.9, -29.5, -29.1),
    8: (-127, -128, -126, -125, -124, -123),
    "iq4": (-127, -139, -133, -121, -115, -108, -101, 124, 118, 113, 107, 101),
    "nvfp4": (12, 14, 13, 11, 10, 9, 8, 7.3),
    "mxfp4": (12, 6, 24),
}
#: With minima, a group's extremes are tried this many steps outside the lowest and the highest level.
_OVERHANGS = ((0, 0), (0.6, 0), (0, 0.6), (-0.5, 0), (0, -0.5))
#: The small scales and minima of a two-level format lie in this range.
_SMALL = {"q2_k": (0, 15), "q4_k": (0, 63), "q5_k": (0, 63), "q3_k": (-32, 31), "iq4_xs": (-32, 31)}
_SMALL["q6_k"] = (-128, 127)
_F16_STEP = 2.0**-24


class Scales(NamedTuple):
    """Each tensor is `[rows, groups]`. A weight is `step * level - minimum`."""

    #: These are the values to store, by their role.
    factors: dict[str, Tensor]
    steps: Tensor
    minima: Tensor | None = None

    @staticmethod
    def joined(parts: list[Scales]) -> Scales:
        if len(parts) == 1:
            return parts[0]
        factors = {role: torch.cat([part.factors[role] for part in parts]) for role in parts[0].factors}
        minima = [part.minima for part in parts if part.minima is not None]
        return Scales(
            factors, torch.cat([part.steps for part in parts]), torch.cat(minima) if minima else None
        )


def choose_scales(
    rows: Tensor, storage: Grouped, group: int, costs: Tensor | None = None, peak: float = 0.0
) -> Scales:
    """`costs` weighs the errors. Without it large weights count for more, as they tend to meet large inputs.

    NVFP4 needs `peak`, the largest magnitude among all weights that share its outer scale.
    """
    groups = _Groups(rows, storage, group, costs)
    roles = {factor.role: factor.dtype for factor in storage.factors}
    if "minimum" in roles:
        return _with_minima(groups, storage)
    kind = "iq4" if storage.name.startswith("iq4") else storage.name if storage.table else storage.bits
    low, high = groups.extremes()
    largest = torch.where(high > -low, high, low)
    if roles["scale"] in ("e8m0", "fp8_fn"):
        largest = largest.abs()
    if storage.name in _SMALL:
        scale: _Scale = _TwoLevels(largest / _REACHES[kind][0] * 1.05, storage)
    else:
        scale = {"e8m0": _PowerOfTwo(), "fp8_fn": _UnderOne(peak)}.get(roles["scale"], _Float(roles["scale"]))
    tried = [(scale.nearest(largest / reach), None) for reach in _REACHES[kind]]
    steps, _ = groups.best(tried)
    # A step that is too large to store must reach the caller, which refuses it.
    if storage.bits < 8 and steps.isfinite().all():
        steps, _ = groups.best([(steps, None), (scale.nearest(groups.refit_step(steps)), None)])
    return Scales(scale.factors(steps), steps)


def _with_minima(groups: _Groups, storage: Grouped) -> Scales:
    two_levels, (low, high) = storage.name in _SMALL, groups.extremes()
    # Small minima have no sign, so a group's lowest level cannot lie above zero.
    low = low.clamp(max=0) if two_levels else low
    starts = []
    for below, above in _OVERHANGS:
        step = (high - low) / (groups.levels.high + below + above)
        starts.append((step, -low - below * step))
    steps, minima = groups.refit(starts)
    if not two_levels:
        steps, minima = _Float("f16").nearest(steps), minima.half().float()
        return Scales({"scale": steps.half(), "minimum": minima.half()}, steps, minima)
    scale, minimum = _TwoLevels(steps, storage), _TwoLevels(minima.clamp(min=0), storage)
    # The levels should stay centred where they were, so another step calls for another minimum.
    pairs = [
        (step, each)
        for step in scale.around(steps)
        for each in minimum.around(minima + (step - steps) * (groups.levels.high / 2))
    ]
    steps, best_minima = groups.best(pairs)
    assert best_minima is not None
    return Scales(scale.factors(steps) | minimum.factors(best_minima, "minimum"), steps, best_minima)


class _Groups:
    """Some rows of a matrix. What it takes and returns has a value for each group, as `[rows, groups]`."""

    def __init__(self, rows: Tensor, storage: Grouped, group: int, costs: Tensor | None) -> None:
        self.levels, self._shape = levels_of(storage, rows.device), (len(rows), -(-rows.shape[1] // group))
        # Sums are quickest with the groups side by side. Each thread gets a slab of its own.
        self._slabs = math.gcd(len(rows), torch.get_num_threads())
        self._values = self._side_by_side(rows, group)
        # Fresh memory costs more than the arithmetic, so every trial works in these two.
        self._first, self._second = torch.empty_like(self._values), torch.empty_like(self._values)
        if costs is None:
            weights = (self._values * inverse(self._values.abs().amax(1, keepdim=True))).square_()
            self._weights = weights.add_(weights.mean(1, keepdim=True))
        else:
            self._weights = self._side_by_side(costs.expand_as(rows), group)
        self._weights.mul_(inverse(self._weights.sum(1, keepdim=True)))

    def extremes(self) -> tuple[Tensor, Tensor]:
        return self._values.amin(1).view(self._shape), self._values.amax(1).view(self._shape)

    def best(self, tried: Iterable[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor | None]:
        """Returns the step and the minimum with the least error, among those `tried`."""
        steps, minima = zip(*tried, strict=True)
        errors = []
        for step, minimum in zip(steps, minima, strict=True):
            error = torch.addcmul(
                self._values, self._round(step, minimum), self._spread(step), value=-1, out=self._second
            )
            error = error if minimum is None else error.add_(self._spread(minimum))
            errors.append(self._sum(error.mul_(error).mul_(self._weights)))
        chosen = _least(torch.stack(errors))
        step = torch.stack(steps).gather(0, chosen)[0]
        return step, None if minima[0] is None else torch.stack(minima).gather(0, chosen)[0]

    def refit_step(self, step: Tensor) -> Tensor:
        """Returns the best step for the codes that `step` gives."""
        levels = self._round(step)
        weighted = torch.mul(levels, self._weights, out=self._second)
        return inverse(self._sum(levels.mul_(weighted))).mul_(self._sum(weighted.mul_(self._values)))

    def refit(self, starts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Fits a step and a minimum to the codes that each start gives, and returns the best fit."""
        mean, sums = self._sum(torch.mul(self._weights, self._values, out=self._first)), []
        for start in starts:
            levels = self._round(*start)
            weighted = torch.mul(levels, self._weights, out=self._second)
            sums += [
                self._sum(weighted),
                self._sum(levels.mul_(weighted)),
                self._sum(weighted.mul_(self._values)),
            ]
        level, square, product = torch.stack(sums).unflatten(0, (-1, 3)).unbind(1)
        covariance = product - level * mean
        steps = covariance / (square - level.square()).clamp_(min=1e-3)
        chosen = _least(-steps * covariance)
        step = steps.gather(0, chosen)[0]
        return step, step * level.gather(0, chosen)[0] - mean

    def _round(self, step: Tensor, minimum: Tensor | None = None) -> Tensor:
        """Returns each weight's level."""
        if minimum is None:
            return self.levels.nearest(torch.mul(self._values, self._spread(inverse(step)), out=self._first))
        shifted = torch.add(self._values, self._spread(minimum), out=self._first)
        return self.levels.nearest(shifted.mul_(self._spread(inverse(step))))

    def _side_by_side(self, rows: Tensor, group: int) -> Tensor:
        padded = F.pad(rows, (0, -rows.shape[1] % group)) if rows.shape[1] % group else rows
        return padded.reshape(self._slabs, -1, group).mT.clone(memory_format=torch.contiguous_format)

    def _spread(self, by_group: Tensor) -> Tensor:
        return by_group.view(self._slabs, 1, -1)

    def _sum(self, values: Tensor) -> Tensor:
        return values.sum(1).view(self._shape)


def _least(errors: Tensor) -> Tensor:
    """Returns the index of the least along the first axis. It is many times quicker than `argmin` there."""
    places = torch.arange(len(errors), 0, -1, device=errors.device).float()[:, None, None]
    errors = errors.nan_to_num(torch.inf, torch.inf)
    return len(errors) - ((errors == errors.amin(0)) * places).amax(0, keepdim=True).long()


class _Scale:
    """One way to store a step."""

    def nearest(self, steps: Tensor) -> Tensor:
        raise NotImplementedError

    def factors(self, steps: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError


class _Float(_Scale):
    def __init__(self, dtype: str) -> None:
        self._dtype = DTYPES.get(dtype, torch.float16)

    def nearest(self, steps: Tensor) -> Tensor:
        least = _F16_STEP if self._dtype == torch.float16 else 1e-30
        return steps.abs().clamp_(min=least).to(self._dtype).float().copysign_(steps)

    def factors(self, steps: Tensor) -> dict[str, Tensor]:
        return {"scale": steps.to(self._dtype)}


class _PowerOfTwo(_Scale):
    """MXFP4's levels are doubled, so a step is half of the stored power."""

    def nearest(self, steps: Tensor) -> Tensor:
        return steps.abs().log2_().round_().clamp_(-126, 126).exp2_()

    def factors(self, steps: Tensor) -> dict[str, Tensor]:
        return {"scale": (steps.log2().round_() + 128).to(torch.uint8)}


class _UnderOne(_Scale):
    """NVFP4's fp8 scales under one outer scale. As a power of two, that has an exact reciprocal."""

    def __init__(self, peak: float) -> None:
        self._fp8 = CODED["fp8_fn"]
        self._unit = 2.0 ** math.ceil(
            math.log2(max(peak, 1e-20) / (min(_REACHES["nvfp4"]) * self._fp8.largest))
        )

    def nearest(self, steps: Tensor) -> Tensor:
        return self._fp8.nearest(steps.abs() / self._unit).mul_(self._unit)

    def factors(self, steps: Tensor) -> dict[str, Tensor]:
        return {
            "scale": self._fp8.pack(steps / self._unit),
            "outer_scale": torch.full_like(steps[:, :1], 2 * self._unit),
        }


class _TwoLevels(_Scale):
    """A small integer for each group, under an f16 for each 256 inputs that just covers `wanted`."""

    def __init__(self, wanted: Tensor, storage: Grouped) -> None:
        (self._low, self._high), count = _SMALL[storage.name], 256 // storage.group
        blocks = wanted.unflatten(1, (-1, count))
        low, high = blocks.amin(2), blocks.amax(2)
        outer = torch.where(high > -low, high, low) / self._low if self._low else high / self._high
        # A subnormal f16 is coarse, and must not be rounded down.
        self._outer = (outer.abs().div_(_F16_STEP).ceil_().mul_(_F16_STEP).copysign_(outer)).half()
        self._unit = self._outer.float().repeat_interleave(count, 1)
        self._inverse = inverse(self._unit)

    def nearest(self, steps: Tensor) -> Tensor:
        return (steps * self._inverse).round_().clamp_(self._low, self._high).mul_(self._unit)

    def around(self, steps: Tensor) -> Iterator[Tensor]:
        """Yields the storable values on either side."""
        return (self.nearest(steps + side * self._unit) for side in (-0.5, 0.5))

    def factors(self, steps: Tensor, role: str = "scale") -> dict[str, Tensor]:
        small = (steps * self._inverse).round_().to(torch.int8).view(torch.uint8)
        return {role: small, f"outer_{role}": self._outer}
