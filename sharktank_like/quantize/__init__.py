"""Changes how a checkpoint stores its weights. Each function returns a new checkpoint and loads nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from tank_runtime.errors import OptionError, SourceError

from ..formats import CODED, LM_HEAD_SCHEMES, WeightFormat, integers, scheme_format
from ..layers import Experts, LatentAttention, Projection
from ..model.checkpoint import Checkpoint
from ..model.config import ModelConfig
from ..tensor_names import CODES, INPUT_SCALE, KV_SCALE, SCALE, WEIGHT
from ..tensors import DTYPES, FP8, LazyTensor, TensorType
from . import ranges, rounding
from .calibrate import Calibration
from .reading import dequantize as dequantize
from .reading import read_matrix, without
from .recoding import can_hold, recode

#: Calibrated scales leave room for values this many times the largest that was seen.
HEADROOM = 2.0


def quantize_blocks(
    checkpoint: Checkpoint,
    scheme: str,
    fp8: str,
    calibration: Calibration | None = None,
    skip: Collection[str] = (),
    group: int | None = None,
    others_dtype: str | None = None,
) -> Checkpoint:
    """Stores the blocks' linears, except routers and those in `skip`, as `scheme` says.

    Static scales, the KV scale too, come from `calibration`. If it has moments, rounding compensates.
    `others_dtype` says that transformers and vLLM are to run the result, and in which type.
    """
    form = scheme_format(scheme, fp8, group)
    if scheme in ("int4", "int8") and others_dtype == "bf16":  # They cast the scales to that type.
        form = replace(form, storage=integers.name_of(form.grouped.bits, "bf16"))
    config = checkpoint.config
    unquantized = {*skip, *config.routers, *config.unquantized_matrices}
    names = [name for name in config.matrices() if name.startswith("blk.") and name not in unquantized]
    if form.activations != "static":
        return store(checkpoint, names, form, calibration)
    # An expert sees too few of the calibration's tokens for a static scale.
    result = store(
        checkpoint, [n for n in names if n in config.stacks], scheme_format("fp8", fp8), calibration
    )
    linears = [name for name in names if name not in config.stacks]
    result = store(result, linears, form, calibration, shares_scales=bool(others_dtype))
    # Matrices that read the same input share its scale.
    scales = {
        matrix.name + INPUT_SCALE: _calibrated(calibration, projection.name, fp8)
        for projection in checkpoint.config.network.each(Projection)
        for matrix in projection.matrices
        if matrix.name in names
    }
    return add_kv_scales(result.with_tensors(result.tensors | scales), fp8, calibration)


def quantize_lm_head(
    checkpoint: Checkpoint,
    fp8: str,
    calibration: Calibration | None = None,
    skip: Collection[str] = (),
    scheme: str = "fp8",
    group: int | None = None,
) -> Checkpoint:
    """Stores the embedding and the LM head as `scheme`, one of `LM_HEAD_SCHEMES`, says."""
    form, lm_head = scheme_format(LM_HEAD_SCHEMES[scheme], fp8, group), checkpoint.config.lm_head_name
    tables = [name for name in checkpoint.config.embedding_tables if name not in (lm_head, *skip)]
    checkpoint = store(checkpoint, tables, form)
    return checkpoint if lm_head in skip else store(checkpoint, [lm_head], form, calibration)


def add_kv_scales(checkpoint: Checkpoint, fp8: str, calibration: Calibration | None) -> Checkpoint:
    blocks = (f"blk.{layer}" for layer in checkpoint.config.network.cached_layers)
    scales = {blk + KV_SCALE: _calibrated(calibration, blk, fp8) for blk in blocks}
    return replace(checkpoint, kv_fp8=fp8).with_tensors(checkpoint.tensors | scales)


def drop_kv_scales(checkpoint: Checkpoint) -> Checkpoint:
    tensors = {k: v for k, v in checkpoint.tensors.items() if not k.endswith(KV_SCALE)}
    return replace(checkpoint, kv_fp8=None).with_tensors(tensors)


def cast(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    """Stores unquantized matrices, norms and biases as `dtype`.

    A 16-bit source's f32 norms stay: Gemma's hold 1 + weight, and would lose the bits of the weight.
    """
    tensors = dict(checkpoint.tensors)
    for name in checkpoint.config.tensor_shapes().keys() & tensors.keys():
        stored = tensors[name].type.dtype
        if stored != dtype and not (name.endswith("norm.weight") and stored == "f32" != checkpoint.dtype):
            tensors[name] = tensors[name].map(functools.partial(ranges.narrow, name=name, dtype=dtype), dtype)
    return replace(checkpoint, tensors=tensors, dtype=dtype)


def convert_fp8(checkpoint: Checkpoint, fp8: str) -> Checkpoint:
    """Brings every fp8 matrix into the format `fp8`.

    A byte means half as much in fnuz as in fn, so fn becomes fnuz without loss, by doubling the scales. The
    other way the scales stay and the values are cast, which rounds those below 2**-6 to a step of 2**-9.
    """
    tensors = dict(checkpoint.tensors)
    other = {k: replace(v, storage=fp8) for k, v in checkpoint.formats.items() if fp8 != v.storage in FP8}
    for name in other:
        tensors[name + CODES] = tensors[name + CODES].map(_to_fnuz if fp8 == "fp8_fnuz" else _to_fn, fp8)
    if fp8 == "fp8_fnuz":
        scales = [name + suffix for name in other for suffix in (SCALE, INPUT_SCALE)]
        if (checkpoint.kv_fp8 or checkpoint.fp8_dtype) == "fp8_fn":
            scales += [name for name in tensors if name.endswith(KV_SCALE)]
        for name in tensors.keys() & scales:
            tensors[name] = tensors[name].map(lambda scale: scale * 2)
    kv_fp8 = fp8 if checkpoint.has_kv_scales else None
    return replace(checkpoint, tensors=tensors, formats=checkpoint.formats | other, kv_fp8=kv_fp8)


def _to_fnuz(codes: Tensor) -> Tensor:
    raw = codes.view(torch.uint8)
    # 0x80 is negative zero in fn and NaN in fnuz. fn's own NaNs must not turn into numbers.
    return raw.masked_fill(raw == 0x80, 0).masked_fill_((raw & 0x7F) == 0x7F, 0x80).view(DTYPES["fp8_fnuz"])


def _to_fn(codes: Tensor) -> Tensor:
    return codes.to(torch.bfloat16).to(DTYPES["fp8_fn"])


def store(
    checkpoint: Checkpoint,
    names: Iterable[str],
    form: WeightFormat,
    calibration: Calibration | None = None,
    shares_scales: bool = False,
) -> Checkpoint:
    """Stores the matrices `names` in the quantized format `form`, whatever their present format.

    With `shares_scales`, a scale for a whole tensor is the same for the matrices that vLLM fuses.
    """
    chosen, shapes, measured = list(names), checkpoint.config.matrices(), dict[str, Tensor]()
    kept = {
        name for name in chosen if name in checkpoint.formats and can_hold(form, checkpoint.formats[name])
    }
    calibrated = {name for name in chosen if calibration and calibration.covers(name)} - kept

    @functools.cache
    def peak(name: str) -> float:
        return rounding.peak(name + WEIGHT, shapes[name], read_matrix(checkpoint, name))

    # Codes and their scales are computed together, and asked for one after the other.
    @functools.lru_cache(maxsize=1)
    def encode(name: str) -> tuple[Tensor, Tensor]:
        if name in kept:
            return rounding.pack(shapes[name], form, recode(checkpoint, name, form))
        shares = form.has_tensor_scale and (shares_scales or bool(form.group))
        shared = max(map(peak, _fused_with(checkpoint.config, name))) if shares else None
        seen = calibration.moments(name) if calibration and name in calibrated else None
        matrix = rounding.Unrounded(name + WEIGHT, shapes[name], read_matrix(checkpoint, name), seen, shared)
        codes, scale, measured[name] = rounding.encode(matrix, form)
        return codes, scale

    def encoded(name: str, index: int) -> Callable[[], Tensor]:
        return lambda: encode(name)[index]

    def error(name: str) -> Tensor:
        if name not in measured:
            encode(name)
        return measured[name]

    rest = without(checkpoint, chosen)
    tensors, errors = dict(rest.tensors), dict(rest.errors)
    for name in chosen:
        outputs, inputs = shapes[name]
        rounding.check_shape(name, inputs, form)
        if not form.can_stack(rows := outputs // checkpoint.config.stacks.get(name, 1)) and rows < outputs:
            raise OptionError(
                f"The experts of {name} have {rows} rows each, which does not suit {form.in_words()}. "
                "Use --quant fp8."
            )
        tensors[name + CODES] = LazyTensor(form.codes_type(outputs, inputs), encoded(name, 0))
        tensors[name + SCALE] = LazyTensor(form.scale_type(outputs, inputs), encoded(name, 1))
        if checkpoint.has_weights and name not in kept:
            kind = TensorType((2 if name in calibrated else 1,), "f32")
            errors[name] = LazyTensor(kind, functools.partial(error, name))
    return replace(rest, formats=rest.formats | dict.fromkeys(chosen, form), errors=errors).with_tensors(
        tensors
    )


def _fused_with(config: ModelConfig, name: str) -> list[str]:
    """Returns `name` and the other matrices that multiply its input."""
    groups = [[matrix.stored for matrix in each.matrices] for each in config.network.each(Projection)]
    groups += [[stack.name for stack in each.stacks[:-1]] for each in config.network.each(Experts)]
    for latent, _, queries, *_ in (each.projections for each in config.network.each(LatentAttention)):
        groups.insert(0, [latent.matrices[0].stored, queries.matrices[0].stored])
    return next((group for group in groups if name in group), [name])


def _calibrated(calibration: Calibration | None, key: str, fp8: str) -> LazyTensor:
    def load() -> Tensor:
        if calibration is None:
            raise SourceError(f"{key} has no calibrated scale, as its source has no weights.")
        return CODED[fp8].scale_for(torch.tensor(calibration.range(key) * HEADROOM))

    return LazyTensor(TensorType((), "f32"), load)
