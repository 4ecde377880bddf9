"""Gives a checkpoint's fp8 codes and scales our names. No code changes, and scales are only widened."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from tank_runtime.errors import SourceError

from ...families import Family
from ...formats import WeightFormat
from ...model.config import ModelConfig
from ...tensor_names import CODES, INPUT_SCALE, KV_SCALE, SCALE, WEIGHT
from ...tensors import FP8, LazyTensor, TensorType
from ..checked import checked_codes, checked_scale
from .packing import squeezed
from .scheme import MXFP8, Scheme

_LOG = logging.getLogger(__name__)
Tensors = dict[str, LazyTensor]
#: Despite its name, `weight_scale_inv` multiplies the codes too.
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
_INPUT_SCALES = ("input_scale", "activation_scale")
_ZERO_POINTS = ("weight_zero_point", "input_zero_point", "output_zero_point")
#: The key and value scales are named after the attention module, with one of these endings.
_KV_SCALES = (
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("kv_scale",),
)


def take_fp8(
    found: Tensors, scheme: Scheme, family: Family, config: ModelConfig, where: str
) -> tuple[Tensors, dict[str, WeightFormat]]:
    """Moves the fp8 matrices out of `found`, and gives their formats. What it cannot place stays there."""
    taken: Tensors = {}
    formats = {}
    for name, shape in config.matrices().items():
        module = family.source_name(name + WEIGHT).removesuffix(WEIGHT)
        if scheme.fp8 and module + WEIGHT in found and found[module + WEIGHT].type.dtype in FP8:
            forms = _of_stacks(scheme.fp8) if name in config.stacks else scheme.fp8
            parts, form = take_matrix(found, module, shape, forms, where)
            if name in config.embedding_tables and form.scaling == "tensor":
                parts[SCALE], form = _for_each_row(parts[SCALE], shape[0]), replace(form, scaling="row")
            # The LM head's input is rounded only if a scale was calibrated for that.
            rounds = name.startswith("blk.") or form.activations == "static"
            formats[name] = form if rounds else replace(form, activations="wide")
            taken |= {name + key: tensor for key, tensor in parts.items()}
    return taken, formats


def take_kv_scales(
    found: Tensors, scheme: Scheme, family: Family, config: ModelConfig, where: str
) -> Tensors:
    """Moves the KV scales out of `found`. They are kept only if they make an fp8 cache for every layer."""
    taken, layers = {}, config.network.cached_layers
    for layer in layers:
        module = family.source_name(f"blk.{layer}.attn_k{WEIGHT}").rsplit(".", 2)[0]
        suffixes = next((each for each in _KV_SCALES if any(f"{module}.{s}" in found for s in each)), ())
        if scales := [_take_scalar(found, module, (suffix,), where) for suffix in suffixes]:
            taken[f"blk.{layer}{KV_SCALE}"] = _stacked(scales) if len(scales) > 1 else scales[0]
    if taken and (len(taken) < len(layers) or not scheme.kv_in_fp8):
        _LOG.warning("%s: tank leaves out the KV scales, which are not for fp8 in every layer.", where)
        return {}
    return taken


def _of_stacks(forms: Sequence[WeightFormat]) -> Sequence[WeightFormat]:
    """Stacked experts have no static scales, and a scale per row where each had only one scale."""
    forms = [replace(form, activations="dynamic") if form.activations == "static" else form for form in forms]
    return [form for form in forms if form.block] + [
        replace(form, scaling="row", block=None) for form in forms
    ]


def take_matrix(
    found: Tensors, module: str, shape: tuple[int, ...], forms: Sequence[WeightFormat], where: str
) -> tuple[Tensors, WeightFormat]:
    """Moves one module out of `found`. Its scales tell which of `forms` it has."""
    codes = found.pop(module + WEIGHT)
    if codes.type.shape != shape:
        raise SourceError(
            f"{where}: {module}{WEIGHT} is {codes.type}, but the config calls for {list(shape)}."
        )
    name, scale = _take(found, module, _WEIGHT_SCALES, where)
    forms = [replace(form, storage=codes.type.dtype) for form in forms]
    shapes = {form: form.scale_type(*shape).shape for form in forms}
    fitting = [form for form in forms if squeezed(shapes[form]) == squeezed(scale.type.shape)]
    if not fitting:
        wanted = " or ".join(dict.fromkeys(str(list(wanted)) for wanted in shapes.values()))
        raise SourceError(f"{where}: {name} is {scale.type}, but the config calls for the shape {wanted}.")
    # Nothing tells a weight-only module from a dynamic one, and not to round is the finer choice.
    has_input_scale = any(f"{module}.{suffix}" in found for suffix in _INPUT_SCALES)
    order = ("static", "wide", "dynamic") if has_input_scale else ("wide", "dynamic", "static")
    form = min(fitting, key=lambda each: order.index(each.activations))
    if scale.type.dtype == "u8" and form.block == MXFP8.fp8[0].block:
        scale = scale.map(lambda exponents: exponents.view(torch.float8_e8m0fnu).float(), "f32")
    taken = {
        CODES: checked_codes(codes, f"{where}: {module}{WEIGHT}"),
        SCALE: checked_scale(scale, shapes[form], f"{where}: {name}", divides=False),
    }
    if form.activations == "static":
        taken[INPUT_SCALE] = _take_scalar(found, module, _INPUT_SCALES, where)
    for suffix in _ZERO_POINTS:
        if (offset := found.pop(f"{module}.{suffix}", None)) and offset.load().float().any():
            raise SourceError(f"{where}: {module}.{suffix} is not zero. Only symmetric fp8 is supported.")
    return taken, form


def _for_each_row(scale: LazyTensor, rows: int) -> LazyTensor:
    return LazyTensor(TensorType((rows, 1), "f32"), lambda: scale.load().repeat(rows, 1))


def _take(found: Tensors, module: str, suffixes: tuple[str, ...], where: str) -> tuple[str, LazyTensor]:
    for suffix in suffixes:
        if (name := f"{module}.{suffix}") in found:
            return name, found.pop(name)
    raise SourceError(f"{where} lacks {module}.{suffixes[0]}. Check that its config belongs to its weights.")


def _take_scalar(found: Tensors, module: str, suffixes: tuple[str, ...], where: str) -> LazyTensor:
    name, scale = _take(found, module, suffixes, where)
    if math.prod(scale.type.shape) != 1:
        raise SourceError(f"{where}: {name} is {scale.type}. Only one scale for the tensor is supported.")
    return checked_scale(scale, (), f"{where}: {name}", divides=True)


def _stacked(scales: list[LazyTensor]) -> LazyTensor:
    return LazyTensor(TensorType((len(scales),), "f32"), lambda: torch.stack([s.load() for s in scales]))
