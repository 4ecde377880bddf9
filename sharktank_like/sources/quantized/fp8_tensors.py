"""Gives a checkpoint's fp8 codes and scales our names. No code changes, and scales are only widened."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from tank_runtime.errors import SourceError

from ...families import Family
from ...formats import WeightFormat
from ...model.checkpoint import Checkpoint, implied_formats
from ...model.config import ModelConfig
from ...tensor_names import CODES, INPUT_SCALE, KV_SCALE, SCALE, WEIGHT
from ...tensors import FP8, LazyTensor, TensorType
from ..checked import checked_codes, checked_scale
from ..packed import lay_out
from .packing import squeezed
from .scheme import Scheme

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


def take_quantized(
    found: Tensors, scheme: Scheme, family: Family, config: ModelConfig, where: str
) -> Tensors:
    """Moves the fp8 matrices and the KV scales out of `found`. What it cannot place stays there."""
    taken: Tensors = {}
    for name, shape in config.matrices().items():
        module = family.source_name(name + WEIGHT).removesuffix(WEIGHT)
        if scheme.scalings and module + WEIGHT in found and found[module + WEIGHT].type.dtype in FP8:
            own = _of_stacks(scheme) if name in config.stacks else scheme
            taken |= {name + key: t for key, t in _take_matrix(found, module, shape, own, where).items()}
    attention = {
        layer: family.source_name(f"blk.{layer}.attn_k{WEIGHT}").rsplit(".", 2)[0]
        for layer in config.network.cached_layers
    }
    for suffixes in _KV_SCALES:
        if any(f"{module}.{suffix}" in found for module in attention.values() for suffix in suffixes):
            for layer, module in attention.items():
                scales = [_take_scalar(found, module, (suffix,), where) for suffix in suffixes]
                taken[f"blk.{layer}{KV_SCALE}"] = _stacked(scales) if len(scales) > 1 else scales[0]
            break
    return taken


def complete(checkpoint: Checkpoint, scheme: Scheme, where: str) -> Checkpoint:
    """Records `scheme` in a checkpoint that holds what `take_quantized` and `take_packed` gave."""
    if scheme.scalings and not checkpoint.fp8_dtype:
        raise SourceError(f"{where}: the config says fp8, but no weight is. Check that they belong together.")
    kv_fp8 = (checkpoint.fp8_dtype or "fp8_fn") if checkpoint.has_kv_scales else None
    formats = implied_formats(checkpoint.tensors, scheme.unscaled_activations, scheme.block)
    for name in formats.keys() & checkpoint.config.stacks.keys():
        formats[name] = replace(formats[name], activations=_of_stacks(scheme).unscaled_activations)
    tensors, packed = lay_out(checkpoint.tensors)
    checkpoint = replace(checkpoint, formats=formats | packed, kv_fp8=kv_fp8).with_tensors(tensors)
    checkpoint.check(where)
    return checkpoint


def _of_stacks(scheme: Scheme) -> Scheme:
    """Stacked experts have a scale per row where each had one for its tensor, and no static scales."""
    activations = frozenset("dynamic" if each == "static" else each for each in scheme.activations)
    return replace(scheme, scalings=scheme.scalings - {"tensor"} | {"row"}, activations=activations)


def _take_matrix(found: Tensors, module: str, shape: tuple[int, int], scheme: Scheme, where: str) -> Tensors:
    codes = found.pop(module + WEIGHT)
    if codes.type.shape != shape:
        raise SourceError(
            f"{where}: {module}{WEIGHT} is {codes.type}, but the config calls for {list(shape)}."
        )
    name, scale = _take(found, module, _WEIGHT_SCALES, where)
    forms = [WeightFormat(FP8[0], s, scheme.block if s == "block" else None) for s in sorted(scheme.scalings)]
    shapes = [form.scale_type(*shape).shape for form in forms]
    fitting = [wanted for wanted in shapes if squeezed(wanted) == squeezed(scale.type.shape)]
    if not fitting:
        wanted = " or ".join(str(list(wanted)) for wanted in shapes)
        raise SourceError(f"{where}: {name} is {scale.type}, but the config calls for the shape {wanted}.")
    taken = {
        CODES: checked_codes(codes, f"{where}: {module}{WEIGHT}"),
        SCALE: checked_scale(scale, fitting[0], f"{where}: {name}", divides=False),
    }
    has_input_scale = any(f"{module}.{suffix}" in found for suffix in _INPUT_SCALES)
    if "static" in scheme.activations and (has_input_scale or len(scheme.activations) == 1):
        taken[INPUT_SCALE] = _take_scalar(found, module, _INPUT_SCALES, where)
    for suffix in _ZERO_POINTS:
        if (offset := found.pop(f"{module}.{suffix}", None)) and offset.load().float().any():
            raise SourceError(f"{where}: {module}.{suffix} is not zero. Only symmetric fp8 is supported.")
    return taken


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
