"""compressed-tensors, as llm-compressor writes it."""

from __future__ import annotations

from ...fields import Fields
from ...formats import integers
from ...formats.grouped import WHOLE_ROW
from .compressed_integers import Integers
from .fp4 import BY_GROUP
from .scheme import MXFP8, Scheme, choice, combine, read_block, read_group, refuse

_SCALINGS = {"tensor": "tensor", "channel": "row", "block": "block"}
_FORMATS = (
    *("float-quantized", "naive-quantized", "mixed-precision", "int-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
#: A group may be just a list of targets under one of these names.
_PRESETS = {
    "FP8": Scheme.of("tensor", "static"),
    "FP8_DYNAMIC": Scheme.of("row", "dynamic"),
    "FP8_BLOCK": Scheme.of("block", "dynamic", (128, 128)),
    "W4A16": Scheme.packed(Integers(4, 128, symmetric=True, in_words=True)),
    "W4A16_ASYM": Scheme.packed(Integers(4, 128, symmetric=False, in_words=True)),
    "W8A8": Scheme.packed(Integers(8, WHOLE_ROW, symmetric=True, in_words=False)),
    **dict.fromkeys(("NVFP4", "NVFP4A16"), Scheme.packed(BY_GROUP[16])),
    **dict.fromkeys(("MXFP4", "MXFP4A16"), Scheme.packed(BY_GROUP[32])),
    **dict.fromkeys(("MXFP8", "MXFP8A16"), MXFP8),
}


def read(table: Fields) -> Scheme:
    refuse(table, "transform_config")
    choice(table.table("sparsity_config"), "format", ["dense"], "dense")
    if "kv_cache_scheme" in table:
        cache = _fp8(table.table("kv_cache_scheme"))
        choice(cache, "strategy", ["tensor"], "tensor")
        choice(cache, "dynamic", [False], False)
    groups = table.table("config_groups")
    schemes = [_group(groups, name) for name in groups.values]
    if schemes:
        choice(table, "format", _FORMATS)
    return combine(schemes)


def _group(groups: Fields, name: str) -> Scheme:
    if isinstance(groups.values[name], list):
        if name.upper() not in _PRESETS:
            raise groups.error(name, f"is not supported. Supported: {', '.join(_PRESETS)}")
        return _PRESETS[name.upper()]
    group = groups.table(name)
    refuse(group, "output_activations")
    choice(group, "format", _FORMATS, _FORMATS[0])
    weights = group.table("weights")
    choice(weights, "dynamic", [False], False)
    implied = {0: "tensor", -1: "channel"}.get(weights.get("group_size", int, 0), "group")
    kind = choice(weights, "type", ["int", "float"], "int")
    bits = choice(weights, "num_bits", integers.BITS if kind == "int" else [4, 8], 8)
    if kind == "int":
        return _integers(weights, bits, choice(weights, "strategy", ["tensor", "channel", "group"], implied))
    choice(weights, "symmetric", [True], True)
    if bits == 4:
        return Scheme.packed(BY_GROUP[choice(weights, "group_size", BY_GROUP)])
    if weights.get("group_size", int, 0) == 32 and "uint8" in weights.get("scale_dtype", str, ""):
        return MXFP8
    scaling = _SCALINGS[choice(weights, "strategy", _SCALINGS, implied)]
    block = read_block(weights, "block_structure") if scaling == "block" else None
    if "input_activations" not in group:
        return Scheme.of(scaling, "wide", block)
    inputs = _fp8(group.table("input_activations"))
    dynamic = inputs.get("dynamic", bool, False)
    choice(inputs, "strategy", ["tensor", "token", "group"] if dynamic else ["tensor"], "tensor")
    return Scheme.of(scaling, "dynamic" if dynamic else "static", block)


def _integers(weights: Fields, bits: int, strategy: str) -> Scheme:
    """The config's activation scheme is ignored, as tank's own rounding is at least as fine."""
    group = read_group(weights, "group_size") if strategy == "group" else WHOLE_ROW
    symmetric, shuffles = weights.get("symmetric", bool, True), weights.values.get("actorder") == "group"
    layouts = (
        Integers(bits, group, symmetric, words, strategy == "tensor", shuffles) for words in (True, False)
    )
    return Scheme.packed(*layouts)


def _fp8(arguments: Fields) -> Fields:
    choice(arguments, "type", ["float"], "int")
    choice(arguments, "num_bits", [8], 8)
    choice(arguments, "symmetric", [True], True)
    return arguments
