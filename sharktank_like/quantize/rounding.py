"""Turns one matrix into codes and scales, some rows at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tank_runtime.errors import OptionError, SourceError

from ..formats import CODED, WeightFormat, integers
from ..formats.grouped import TILE
from ..tensors import DTYPES
from .compensate import Compensator, Moments
from .ranges import RangeCheck

#: Each call goes through a matrix once, and yields slices of its rows with their values in f32.
Chunks = Callable[[], Iterator[tuple[slice, Tensor]]]
#: Matrices are converted to f32 about this many elements at a time, which a CPU's cache holds.
CHUNK = 2**18
#: Error-compensating rounding takes a step for each column, so it wants many more rows at a time.
COMPENSATED_CHUNK = 2**26


def check_shape(name: str, inputs: int, form: WeightFormat) -> None:
    if inputs % (multiple := form.input_multiple):
        raise OptionError(
            f"{form.storage} packs {multiple} inputs at a time, and {name} has {inputs}. Use fp8-weight."
        )


def chunked(
    codes: Tensor, scale: Tensor | None, form: WeightFormat, shape: tuple[int, ...], size: int
) -> Chunks:
    """Reads a matrix that is stored in `form`, about `size` values at a time and in whole tiles."""
    (outputs, inputs), height = shape, form.output_multiple
    unit = math.lcm(height, TILE)
    step = max(1, size // (inputs * unit)) * unit

    def chunks() -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, outputs, step):
            span, shared = slice(start, start + step), slice(start // height, (start + step) // height)
            own = scale[shared] if scale is not None and scale.ndim else scale
            yield span, form.dequantize(codes[shared if form.group else span], own)[: outputs - start]

    return chunks


def encode(
    name: str, shape: tuple[int, int], chunks: Chunks, form: WeightFormat, moments: Moments | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a matrix's codes, scales and errors. Without `moments`, each weight takes the nearest code."""
    kinds = form.codes_type(*shape), form.scale_type(*shape)
    codes, scale = (torch.empty(kind.shape, dtype=DTYPES[kind.dtype]) for kind in kinds)
    compensator = Compensator(moments) if moments else None
    measures: list[Callable[[Tensor], float]] = [lambda rows: rows.square().sum().item()]
    if moments:
        measures.append(moments.output_energy)
    energies = torch.zeros(len(measures), 2, dtype=torch.float64)
    fill = _fill_groups if form.group else _fill_blocks if form.block else _fill_floats
    # Only an f32 scale for each row covers any weights.
    may_flush = form.scaling != "row" or scale.dtype == torch.float16
    tolerance = 0.02 if form.group and form.grouped.bits == 8 else 0.15
    check = RangeCheck(name, form.storage, tolerance, "Use fp8-weight, or --keep-unquantized.")
    for rows, rounded in fill(name, chunks, form, compensator, codes, scale):
        if may_flush:
            check.add(rows, rounded)
        difference = rounded.sub_(rows)
        energies += torch.tensor([[measure(difference), measure(rows)] for measure in measures])
    check.finish()
    return codes, scale, (energies[:, 0] / energies[:, 1].clamp(min=1e-300)).sqrt().float()


def _fill_floats(
    name: str,
    chunks: Chunks,
    form: WeightFormat,
    compensator: Compensator | None,
    codes: Tensor,
    scale: Tensor,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Fills `codes` and `scale`. Yields each chunk, and what it has become."""
    amax = _finite(name, torch.cat([rows.abs().amax(1, keepdim=True) for _, rows in chunks()]))
    storage = CODED[form.storage]
    scale.copy_(storage.scale_for(amax if form.scaling == "row" else amax.max(), form.activations == "pow2"))
    divisors = _in_range(name, scale, form).float().expand_as(amax)
    for span, rows in chunks():
        if compensator and form.scaling == "row" and form.activations != "pow2":
            scale[span] = compensator.best_scales(rows, scale[span], storage.nearest)
            divisors[span] = scale[span]
        scaled = rows / divisors[span]
        rounded = compensator.round(scaled, storage.nearest) if compensator else storage.nearest(scaled)
        codes[span] = storage.pack(rounded)
        yield rows, rounded.mul_(divisors[span])


def _fill_blocks(
    name: str,
    chunks: Chunks,
    form: WeightFormat,
    compensator: Compensator | None,
    codes: Tensor,
    scale: Tensor,
) -> Iterator[tuple[Tensor, Tensor]]:
    """A chunk need not be a whole block high, so a first pass finds the scales."""
    assert form.block
    storage, (height, width) = CODED[form.storage], form.block
    by_row = torch.cat([F.max_pool1d(rows.abs(), width, ceil_mode=True) for _, rows in chunks()])
    scale.copy_(storage.scale_for(F.max_pool1d(_finite(name, by_row).T, height, ceil_mode=True).T))
    divisors = scale.repeat_interleave(height, 0)[: len(by_row)]
    for span, rows in chunks():
        steps = divisors[span].repeat_interleave(width, 1)[:, : rows.shape[1]]
        rounded = storage.nearest(
            (compensator.round(rows, storage.nearest, steps) if compensator else rows) / steps
        )
        codes[span] = storage.pack(rounded)
        yield rows, rounded.mul_(steps)


def _fill_groups(
    name: str,
    chunks: Chunks,
    form: WeightFormat,
    compensator: Compensator | None,
    codes: Tensor,
    scale: Tensor,
) -> Iterator[tuple[Tensor, Tensor]]:
    storage, costs = form.grouped, compensator.costs if compensator else None
    nearest = functools.partial(integers.nearest, bits=storage.bits)
    for span, rows in chunks():
        _finite(name, rows.abs().amax())
        group, pieces = min(form.group, rows.shape[1]), rows.split(max(1, CHUNK // rows.shape[1]))
        scales = torch.cat([integers.best_scales(piece, storage.bits, group, costs) for piece in pieces])
        steps = _in_range(name, scales, form).repeat_interleave(group, 1)[:, : rows.shape[1]]
        rounded = nearest((compensator.round(rows, nearest, steps) if compensator else rows) / steps)
        tiles = slice(span.start // TILE, span.stop // TILE)
        codes[tiles] = storage.pack((rounded + storage.zero).to(torch.uint8))
        scale[tiles] = storage.pack_factors({"scale": scales.half()})
        yield rows, rounded.mul_(steps)


def _finite(name: str, magnitudes: Tensor) -> Tensor:
    if not magnitudes.isfinite().all():
        raise SourceError(f"{name} holds NaN or infinity, so it cannot be quantized.")
    return magnitudes


def _in_range(name: str, scales: Tensor, form: WeightFormat) -> Tensor:
    if scales.isinf().any():
        raise OptionError(
            f"{name} has values too large for {form.storage} and its f16 scales. Use fp8-weight."
        )
    return scales
