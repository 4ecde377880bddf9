"""Takes the codes of one format in groups into another that can hold them, with no second rounding."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..formats import Grouped, WeightFormat
from ..formats.grouped import TILE
from ..model.checkpoint import Checkpoint
from ..tensor_names import CODES, SCALE
from ..tensors import DTYPES, UNQUANTIZED
from .levels import levels_of
from .ranges import f16_check
from .reading import CHUNK, rows_in

#: These are some rows, a byte for each of their codes, and their factors by role.
Coded = tuple[slice, Tensor, dict[str, Tensor]]


def can_hold(target: WeightFormat, source: WeightFormat) -> bool:
    if not (target.group and source.group) or source.reordered or source.group % target.group:
        return False
    new, old = target.grouped, source.grouped
    if not set(_levels(old)) <= set(_levels(new)) or new.unit != old.unit:
        return False
    if not (_has_one_level(new) and _has_one_level(old)):
        return new.factors == old.factors and source.group == target.group
    offsets = [{role for role, _, _ in each.factors} - {"scale"} for each in (new, old)]
    # Nearly every bf16 scale is exact in f16. An f32 scale loses bits that are far below a code's step.
    return new.factors[0].dtype in ("f16", old.factors[0].dtype) and (
        offsets[0] == offsets[1] or offsets == [{"minimum"}, {"zero"}]
    )


def recode(checkpoint: Checkpoint, name: str, target: WeightFormat) -> Iterator[Coded]:
    """Yields the matrix `name` in `target`, which `can_hold` it."""
    source, (outputs, inputs) = checkpoint.formats[name], checkpoint.config.matrices()[name]
    codes, scales = (checkpoint.tensors[name + suffix].load() for suffix in (CODES, SCALE))
    old, new, step = source.grouped, target.grouped, rows_in(4 * CHUNK, inputs)
    by_code = levels_of(new, codes.device).codes(torch.tensor(_levels(old)).float())
    check = f16_check(name + SCALE, "Choose an unquantized type.")
    for start in range(0, outputs, step):
        tiles, count = slice(start // TILE, (start + step) // TILE), min(step, outputs - start)
        own = old.unpack_codes(codes[tiles])[:count]
        if _levels(old) != _levels(new):
            own = by_code.index_select(0, own.flatten().int()).view(own.shape)
        found = {
            role: each[:count]
            for role, each in old.unpack_factors(scales[tiles], inputs, source.group).items()
        }
        if source.group != target.group:
            group_of = torch.arange(0, inputs, target.group) // source.group
            found = {role: each[:, group_of] for role, each in found.items()}
        if new.factors[0].dtype == "f16" != old.factors[0].dtype:
            check.add(found["scale"], found["scale"].half())
        if "zero" in found:
            found["minimum"] = found["zero"] * found["scale"]
        yield (
            slice(start, start + step),
            own,
            {role: _stored(found[role], kind) for role, kind, _ in new.factors},
        )
    check.finish()


def _levels(storage: Grouped) -> list[float]:
    return [value - storage.zero for value in storage.table or range(2**storage.bits)]


def _has_one_level(storage: Grouped) -> bool:
    return storage.factors[0].dtype in UNQUANTIZED


def _stored(values: Tensor, dtype: str) -> Tensor:
    if dtype in DTYPES:
        return values.to(DTYPES[dtype]).clone(memory_format=torch.contiguous_format)
    return (values.log2().round() + 127 if dtype == "e8m0" else values).int().to(torch.uint8)
