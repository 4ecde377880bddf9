"""Turns one matrix into codes and scales, some rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tank_runtime.errors import OptionError, SourceError

from .compensate import Compensator, Moments
from .formats import CODED, WeightFormat
from .tensors import DTYPES

#: Goes through a matrix in f32, each time that it is called: which rows, and their values.
Chunks = Callable[[], Iterator[tuple[slice, Tensor]]]
#: Matrices are widened to f32 about this many elements at a time, which a CPU's cache holds.
CHUNK = 2**18
#: Error-compensating rounding takes a step for each column, so it wants many more rows at a time.
COMPENSATED_CHUNK = 2**26


def check_shape(name: str, inputs: int, form: WeightFormat) -> None:
    if inputs % (parts := form.stored.parts):
        raise OptionError(
            f"{form.storage} packs {parts} inputs at a time, and {name} has {inputs}. Use fp8-weight."
        )


def chunked(codes: Tensor, scale: Tensor | None, form: WeightFormat, size: int) -> Chunks:
    """The values of a matrix that is stored in `form`, about `size` at a time."""
    height = form.block[0] if form.block else 1
    step = max(1, size // (codes.shape[1] * height))

    def chunks() -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, -(-len(codes) // height), step):
            span = slice(start * height, (start + step) * height)
            own = scale[start : start + step] if scale is not None and scale.ndim else scale
            yield span, form.dequantize(codes[span], own)

    return chunks


def encode(
    name: str, shape: tuple[int, int], chunks: Chunks, form: WeightFormat, moments: Moments | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and errors of one matrix. Without `moments`, each weight goes to the nearest code."""
    amax = torch.cat([rows.abs().amax(1, keepdim=True) for _, rows in chunks()])
    if not amax.isfinite().all():
        raise SourceError(f"{name} holds NaN or infinity, so it cannot be quantized.")
    storage = CODED[form.storage]
    scale = storage.scale_for(amax if form.scaling == "row" else amax.max(), form.activations == "pow2")
    if scale.isinf().any():
        scales = f"{form.storage} and its {storage.scale_dtype} scales"
        raise OptionError(f"{name} has values too large for {scales}. Use fp8-weight.")
    kind = form.codes_type(*shape)
    codes, divisors = torch.empty(kind.shape, dtype=DTYPES[kind.dtype]), scale.float().expand_as(amax)
    compensator = Compensator(moments) if moments else None
    measures = [lambda rows: rows.square().sum().item(), *([moments.output_energy] if moments else [])]
    energies = torch.zeros(len(measures), 2, dtype=torch.float64)
    for span, rows in chunks():
        if compensator and form.scaling == "row" and form.activations != "pow2":
            scale[span] = compensator.best_scales(rows, scale[span], storage.nearest)
            divisors[span] = scale[span]
        scaled = rows / divisors[span]
        rounded = compensator.round(scaled, storage.nearest) if compensator else storage.nearest(scaled)
        codes[span] = storage.pack(rounded)
        difference = rounded.mul_(divisors[span]).sub_(rows)
        energies += torch.tensor([[measure(difference), measure(rows)] for measure in measures])
    return codes, scale, (energies[:, 0] / energies[:, 1].clamp(min=1e-300)).sqrt().float()
