"""Finds weights that are too large or too small for f16, or for a format whose scales are f16."""

from __future__ import annotations

import logging

import torch
from torch import Tensor

from tank_runtime.errors import OptionError

from ..tensors import DTYPES

#: The least step of f16 is 2**-24. It adds an error of under 0.5% to weights that are larger than this.
TINY = 2.0**-18
#: Training leaves the rows that it never uses about this small, and nothing is lost with them.
_DEAD = 1e-12
#: A block counts as ruined above this relative error.
_BLOCK, _RUINED = 32, 0.2


class RangeCheck:
    """Takes a tensor some rows at a time, and measures the error of its tiny blocks."""

    def __init__(self, name: str, storage: str, tolerance: float, advice: str) -> None:
        """`tolerance` is a relative error that the format stays well within for weights of a usual size."""
        self._name, self._storage, self._tolerance, self._advice = name, storage, tolerance, advice
        self._energy = self._lost_energy = 0.0
        self._ruined = 0

    def add(self, exact: Tensor, stored: Tensor) -> None:
        if stored.dtype == torch.float16 and stored.isinf().any():
            raise OptionError(f"{self._name} has values too large for {self._storage}. {self._advice}")
        width = _BLOCK if exact.shape[-1] % _BLOCK == 0 else exact.shape[-1]
        blocks = exact.reshape(-1, width)
        sizes = torch.linalg.vector_norm(blocks.float(), dim=1).double() / (TINY * width**0.5)
        self._energy += sizes[~(tiny := sizes < 1)].square().sum().item()
        if tiny.any():
            # In units of TINY and in f64, the squares of these weights do not underflow.
            wanted, found = (each.reshape(-1, width)[tiny].double() / TINY for each in (exact, stored))
            errors, energies = (found - wanted).square().mean(1), wanted.square().mean(1)
            self._energy += energies.sum().item()
            self._lost_energy += errors.sum().item()
            self._ruined += width * int(
                ((errors > _RUINED**2 * energies) & (energies > (_DEAD / TINY) ** 2)).sum()
            )

    def finish(self) -> None:
        """Refuses a tensor that is ruined as a whole, and warns of one that has ruined parts."""
        if self._lost_energy > self._tolerance**2 * self._energy:
            error = (self._lost_energy / self._energy) ** 0.5
            raise OptionError(
                f"{self._name} has values too small for {self._storage}, which would change them by "
                f"{error:.0%}. {self._advice}"
            )
        if self._ruined:
            logging.getLogger(__name__).warning(
                "%s has %s values too small for %s. They are tiny beside its others, but if the model needs "
                "them, its output will be wrong. %s",
                *(self._name, f"{self._ruined:,}", self._storage, self._advice),
            )


def f16_check(name: str, advice: str = "Use --dtype bf16 or f32.") -> RangeCheck:
    return RangeCheck(name, "f16", 0.01, advice)


def narrow(values: Tensor, name: str, dtype: str) -> Tensor:
    """Casts a whole tensor to `dtype`, and refuses one that f16 cannot hold."""
    result = values.to(DTYPES[dtype])
    # A bias is added to larger values, so it may round to zero.
    if (
        dtype == "f16"
        and values.dtype != torch.float16
        and (not name.endswith("bias") or result.isinf().any())
    ):
        check, step = f16_check(name), max(1, 2**18 * len(values) // values.numel())
        for exact, stored in zip(values.split(step), result.split(step), strict=True):
            check.add(exact, stored)
        check.finish()
    return result
