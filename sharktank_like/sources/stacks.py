"""Joins the modules of a checkpoint's experts into one matrix for all of them. No code or scale changes."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from ..tensors import DTYPES, LazyTensor, TensorType
from .packed import Packed

_LOG = logging.getLogger(__name__)
MEMBER = re.compile(r"(.+\.experts)\.(0|[1-9]\d{0,5})\.(\w+)\.(\w+)")
INPUT_SCALES = ("input_scale", "activation_scale", "input_zero_point")


def stack_experts(found: dict[str, LazyTensor], experts: int, where: str) -> dict[str, LazyTensor]:
    """Joins `X.experts.N.MATRIX.SUFFIX` for all N into `X.experts.MATRIX.SUFFIX`."""
    matches = {name: match for name in found if (match := MEMBER.fullmatch(name)) and int(match[2]) < experts}
    result = {name: tensor for name, tensor in found.items() if name not in matches}
    kinds = dict.fromkeys(match.group(1, 3, 4) for match in matches.values())
    if any(suffix in INPUT_SCALES for _, _, suffix in kinds):
        _LOG.warning(
            "%s: tank scales the experts' activations per token, and leaves out their input scales.", where
        )
    for block, part, suffix in (kind for kind in kinds if kind[2] not in INPUT_SCALES):
        names = [f"{block}.{expert}.{part}.{suffix}" for expert in range(experts)]
        if missing := next((name for name in names if name not in found), None):
            raise SourceError(f"{where} lacks {missing}, which other experts have.")
        members, first = [found[name] for name in names], found[names[0]].type
        if odd := next((name for name in names if found[name].type != first), None):
            raise SourceError(
                f"{where}: {odd} is {found[odd].type}, but {names[0]} is {first}. Experts must be alike."
            )
        if isinstance(members[0], Packed):
            stack: LazyTensor = Packed.stacked([member for member in members if isinstance(member, Packed)])
        else:
            weight = found.get(f"{block}.0.{part}.weight")
            # One scale for an expert becomes one for each of its rows.
            whole = math.prod(first.shape) == 1 and suffix != "bias" and weight and weight.type.shape
            stack = _stacked(members, (weight.type.shape[0], 1) if weight and whole else first.shape or (1,))
        if result.setdefault(f"{block}.{part}.{suffix}", stack) is not stack:
            raise SourceError(f"{where} holds {names[0]} both alone and in a joined tensor.")
    return result


def _stacked(members: Sequence[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    def load() -> Tensor:
        first = members[0].load()
        stack = torch.empty((len(members), *shape), dtype=DTYPES.get(members[0].type.dtype, first.dtype))
        for i, member in enumerate(members):
            values = member.load() if i else first
            stack[i] = values.reshape(()) if values.numel() == 1 else values
        return stack.flatten(0, 1)

    return LazyTensor(TensorType((len(members) * shape[0], *shape[1:]), members[0].type.dtype), load)
