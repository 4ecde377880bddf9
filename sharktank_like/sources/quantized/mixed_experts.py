"""Gives the experts of one matrix one format, where a quantizer treated some of them differently.

Kernels read all experts as one matrix. Integers of several widths or groups fit the finest of them without
loss. Any other mix is widened.
"""

from __future__ import annotations

import collections
import logging
import math
from dataclasses import replace

import torch
from torch import Tensor

from ...formats import WeightFormat, integers
from ...formats.grouped import WHOLE_ROW
from ...tensor_names import CODES, SCALE, WEIGHT
from ...tensors import DTYPES, FP8, UNQUANTIZED, LazyTensor, TensorType
from ..packed import Packed
from ..stacks import INPUT_SCALES, MEMBER
from .fp8_tensors import Tensors, take_matrix
from .scheme import Scheme

_LOG = logging.getLogger(__name__)


def unify_experts(found: Tensors, scheme: Scheme, dtype: str, where: str) -> None:
    """Replaces such experts in `found`. What is widened becomes `dtype`."""
    stacks: dict[str, dict[str, dict[str, object]]] = collections.defaultdict(dict)
    for name, tensor in found.items():
        if (match := MEMBER.fullmatch(name)) and match[4] not in ("bias", *INPUT_SCALES):
            kind = replace(tensor.form, reordered=False) if isinstance(tensor, Packed) else tensor.type
            stacks[f"{match[1]}.*.{match[3]}"].setdefault(name.rpartition(".")[0], {})[match[4]] = kind
    for stack, modules in stacks.items():
        weights = [found[name] for module in modules if (name := module + WEIGHT) in found]
        first = next(iter(modules.values()))
        # Experts that lack a weight or differ in shape are reported when they are stacked.
        damaged = len(weights) < len(modules) or len({weight.type.shape for weight in weights}) > 1
        if damaged or all(kinds == first for kinds in modules.values()):
            continue
        packed = [
            each for each in weights if isinstance(each, Packed) and each.form.stored in integers.STORAGES
        ]
        if len(packed) == len(weights):
            form = _finest([each.form for each in packed])
            found |= {
                module + WEIGHT: _recoded(each, form) for module, each in zip(modules, packed, strict=True)
            }
        else:
            _LOG.warning(
                "%s: the experts %s differ in format, so tank widens them to %s.", where, stack, dtype
            )
            found |= {module + WEIGHT: _widened(found, module, scheme, dtype, where) for module in modules}


def _finest(forms: list[WeightFormat]) -> WeightFormat:
    dtypes = {form.grouped.factors[0].dtype for form in forms}
    bits, dtype = max(form.grouped.bits for form in forms), dtypes.pop() if len(dtypes) == 1 else "f32"
    groups = {form.group for form in forms}
    group = math.gcd(*groups - {WHOLE_ROW}) or WHOLE_ROW
    return WeightFormat.in_groups(integers.name_of(bits, dtype, zero_points=True), group)


def _recoded(matrix: Packed, form: WeightFormat) -> Packed:
    """No code changes: the zero point that its own format implies is stored."""
    group_of = torch.arange(0, matrix.type.shape[1], form.group) // matrix.form.group

    def factors(span: slice) -> dict[str, Tensor]:
        own = matrix.factors(span)
        scale = own["scale"].to(DTYPES[form.grouped.factors[0].dtype])
        zero = own["zero"] if "zero" in own else torch.full(scale.shape, matrix.form.grouped.zero)
        return {"scale": scale[:, group_of], "zero": zero.to(torch.uint8)[:, group_of]}

    kind = TensorType(matrix.type.shape, form.storage)
    return replace(matrix, type=kind, form=replace(form, reordered=matrix.form.reordered), factors=factors)


def _widened(found: Tensors, module: str, scheme: Scheme, dtype: str, where: str) -> LazyTensor:
    weight = found[module + WEIGHT]
    if isinstance(weight, Packed):
        parts, form = weight.tensors(), weight.form
    elif weight.type.dtype in FP8 and len(weight.type.shape) == 2:
        parts, form = take_matrix(found, module, weight.type.shape, scheme.fp8, where)
    else:
        wide = weight.type.dtype in UNQUANTIZED
        return weight.map(lambda values: values.to(DTYPES[dtype]), dtype) if wide else weight

    def load() -> Tensor:
        values = form.dequantize(parts[CODES].load(), parts[SCALE].load())[: weight.type.shape[0]]
        if isinstance(weight, Packed) and weight.order is not None:
            values = values[:, weight.order.argsort()]
        return values.to(DTYPES[dtype])

    return LazyTensor(TensorType(weight.type.shape, dtype), load)
