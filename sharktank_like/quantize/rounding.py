"""Turns one matrix into codes and scales, some rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tank_runtime.errors import OptionError, SourceError

from ..formats import CODED, WeightFormat
from ..formats.grouped import TILE
from ..progress import activity
from ..tensors import DTYPES
from .compensate import Compensator
from .levels import inverse, levels_of
from .moments import Moments
from .ranges import RangeCheck
from .reading import CHUNK, Chunks, rows_in
from .recoding import Coded
from .scales import Scales, choose_scales

#: Error-compensating rounding takes a step for each column, so it wants many rows at a time.
_COMPENSATED_CHUNK = {"cpu": 2**24, "cuda": 2**26}
#: It is told some rows, their moments, and what they have become.
Observer = Callable[[Tensor, Moments | None, Tensor], None]


@dataclass(frozen=True)
class Unrounded:
    """A matrix and what is known of its inputs. Without `moments`, each weight takes the nearest code."""

    name: str
    shape: tuple[int, int]
    chunks: Chunks
    moments: Moments | None = None
    #: A scale for the whole matrix must cover this magnitude. By default that is the matrix's own largest.
    peak: float | None = None

    def pieces(self) -> Iterator[tuple[slice, Tensor, Moments | None, Compensator | None]]:
        """Yields some rows at a time, on the device of the moments. A piece of a stack is whole experts."""
        (outputs, inputs), moments = self.shape, self.moments
        if moments is None or moments.is_diagonal:
            for span, rows in self.chunks(rows_in(_cached_values(torch.device("cpu")), inputs)):
                yield span, rows, None, None
            return
        device, experts = moments.products.device, len(moments.products)
        unit, compensator = TILE if experts == 1 else math.lcm(TILE, outputs // experts), None
        with activity(f"Rounding {self.name}"):
            for span, rows in self.chunks(rows_in(_COMPENSATED_CHUNK[device.type], inputs, unit)):
                own = moments.of_rows(span, outputs)
                compensator = compensator if compensator and experts == 1 else Compensator(own)
                yield span, rows.to(device), own, compensator

    def largest(self) -> float:
        return peak(self.name, self.shape, self.chunks) if self.peak is None else self.peak


def check_shape(name: str, inputs: int, form: WeightFormat) -> None:
    if inputs % (multiple := form.input_multiple):
        raise OptionError(
            f"{form.storage} packs {multiple} inputs at a time, and {name} has {inputs}. Use fp8-weight."
        )


def peak(name: str, shape: tuple[int, int], chunks: Chunks) -> float:
    return max(_finite(name, rows.abs().amax()).item() for _, rows in chunks(rows_in(CHUNK, shape[1])))


def encode(matrix: Unrounded, form: WeightFormat) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes, the scales, and the relative error of the weights and, with moments, the outputs."""
    energies = torch.zeros(2 if matrix.moments else 1, 2, dtype=torch.float64)
    # Only an f32 scale for each row covers any weights.
    may_flush = form.scaling != "row" or form.stored.scale_dtype == "f16"
    check = range_check(matrix.name, form, "Use fp8-weight, or --keep-unquantized.")

    def measure(rows: Tensor, moments: Moments | None, rounded: Tensor) -> None:
        if may_flush:
            check.add(rows, rounded)
        both = rounded.sub_(rows), rows
        found = [[each.square().sum().item() for each in both]]
        energies.add_(
            torch.tensor(found + ([[moments.output_energy(each) for each in both]] if moments else []))
        )

    if form.group:
        codes, scale = pack(matrix.shape, form, round_groups(matrix, form, measure, "Use fp8-weight."))
    else:
        codes, scale = _empty(matrix.shape, form)
        (_fill_blocks if form.block else _fill_floats)(matrix, form, codes, scale, measure)
    check.finish()
    return codes, scale, (energies[:, 0] / energies[:, 1].clamp(min=1e-300)).sqrt().float()


def range_check(name: str, form: WeightFormat, advice: str) -> RangeCheck:
    tolerance = {8: 0.02, 3: 0.25, 2: 0.45}.get(form.grouped.bits if form.group else 0, 0.15)
    return RangeCheck(name, form.storage, tolerance, advice)


def round_groups(matrix: Unrounded, form: WeightFormat, observer: Observer, advice: str) -> Iterator[Coded]:
    """Rounds to a format in groups. `advice` is for a matrix whose values are too large for it."""
    (outputs, inputs), storage = matrix.shape, form.grouped
    group, largest = min(form.group, inputs), matrix.largest() if form.has_tensor_scale else 0.0
    squares = matrix.moments.mean_squares() if matrix.moments and matrix.moments.is_diagonal else None
    for span, rows, moments, compensator in matrix.pieces():
        _finite(matrix.name, torch.stack(rows.aminmax()))
        costs, levels = compensator.costs if compensator else squares, levels_of(storage, rows.device)
        first, each = (0, len(rows)) if compensator else (span.start, outputs)
        found = []
        for start in range(0, len(rows), count := rows_in(_cached_values(rows.device), inputs)):
            part = rows[start : start + count]
            own = None if costs is None else _by_row(costs, each, first + start, len(part))
            found.append(choose_scales(part, storage, group, own, largest))
        scales = Scales.joined(found)
        if not all(each.isfinite().all() for each in scales[1:] if each is not None):
            raise OptionError(
                f"{matrix.name} has values too large for {form.storage} and its f16 scales. {advice}"
            )
        steps = _spread(scales.steps, group, inputs)
        minima = None if scales.minima is None else _spread(scales.minima, group, inputs)
        shifted = rows if minima is None else rows + minima
        if compensator:
            shifted = compensator.round(shifted, levels.nearest, steps)
        rounded = levels.nearest(_spread(inverse(scales.steps), group, inputs).mul_(shifted))
        yield span, levels.codes(rounded), scales.factors
        rounded *= steps
        observer(rows, moments, rounded if minima is None else rounded.sub_(minima))


def pack(shape: tuple[int, int], form: WeightFormat, pieces: Iterable[Coded]) -> tuple[Tensor, Tensor]:
    """Lays codes in groups and their factors out as tank stores them."""
    codes, scale = _empty(shape, form)
    for span, own, factors in pieces:
        tiles = slice(span.start // TILE, span.stop // TILE)
        codes[tiles], scale[tiles] = form.grouped.pack(own), form.grouped.pack_factors(factors)
    return codes, scale


def _fill_floats(
    matrix: Unrounded, form: WeightFormat, codes: Tensor, scale: Tensor, observer: Observer
) -> None:
    storage, by_row = CODED[form.storage], form.scaling == "row"
    if not by_row:
        scale.copy_(storage.scale_for(torch.tensor(matrix.largest())))
    for span, rows, moments, compensator in matrix.pieces():
        if by_row:
            amax = _finite(matrix.name, rows.abs().amax(1, keepdim=True))
            scale[span] = storage.scale_for(amax, form.activations == "pow2")
            if scale[span].isinf().any():
                raise OptionError(f"{matrix.name} has values too large for {form.storage}. Use fp8-weight.")
            if compensator and form.activations != "pow2":
                scale[span] = compensator.best_scales(rows, scale[span], storage.nearest)
        divisors = (scale[span] if by_row else scale).to(rows)
        rounded = (
            compensator.round(rows / divisors, storage.nearest)
            if compensator
            else storage.nearest(rows / divisors)
        )
        codes[span] = storage.pack(rounded.cpu())
        observer(rows, moments, rounded.mul_(divisors))


def _fill_blocks(
    matrix: Unrounded, form: WeightFormat, codes: Tensor, scale: Tensor, observer: Observer
) -> None:
    """A chunk need not be a whole block high, so a first pass finds the scales."""
    assert form.block
    storage, (height, width), inputs = CODED[form.storage], form.block, matrix.shape[1]
    chunks = matrix.chunks(rows_in(CHUNK, inputs))
    by_row = torch.cat([F.max_pool1d(rows.abs(), width, ceil_mode=True) for _, rows in chunks])
    scale.copy_(storage.scale_for(F.max_pool1d(_finite(matrix.name, by_row).T, height, ceil_mode=True).T))
    divisors = scale.repeat_interleave(height, 0)[: len(by_row)]
    for span, rows, moments, compensator in matrix.pieces():
        steps = _spread(divisors[span].to(rows), width, inputs)
        rounded = storage.nearest(
            (compensator.round(rows, storage.nearest, steps) if compensator else rows) / steps
        )
        codes[span] = storage.pack(rounded)
        observer(rows, moments, rounded.mul_(steps))


def _cached_values(device: torch.device) -> int:
    """Returns how many values to work on at once: what the cores' caches hold, or what keeps a GPU busy."""
    return CHUNK // 2 * torch.get_num_threads() if device.type == "cpu" else 2**24


def _by_row(by_expert: Tensor, rows: int, start: int, count: int) -> Tensor:
    """Returns the values for `count` rows from `start`, where the experts have `rows` rows in all."""
    if len(by_expert) == 1:
        return by_expert
    return by_expert[torch.arange(start, start + count, device=by_expert.device) // (rows // len(by_expert))]


def _spread(by_group: Tensor, group: int, inputs: int) -> Tensor:
    return (
        by_group[..., None]
        .expand(-1, -1, group)
        .clone(memory_format=torch.contiguous_format)
        .flatten(1)[:, :inputs]
    )


def _empty(shape: tuple[int, int], form: WeightFormat) -> tuple[Tensor, Tensor]:
    codes, scale = form.codes_type(*shape), form.scale_type(*shape)
    return torch.empty(codes.shape, dtype=DTYPES[codes.dtype]), torch.empty(
        scale.shape, dtype=DTYPES[scale.dtype]
    )


def _finite(name: str, magnitudes: Tensor) -> Tensor:
    if not magnitudes.isfinite().all():
        raise SourceError(f"{name} holds NaN or infinity, so it cannot be quantized.")
    return magnitudes
