"""compressed-tensors, as llm-compressor writes it."""

from __future__ import annotations

from ...fields import Fields
from ...formats.grouped import WHOLE_ROW
from .compressed_integers import Integers
from .fp4 import Fp4
from .scheme import Scheme, choice, combine, read_block, read_group, refuse

_SCALINGS = {"tensor": "tensor", "channel": "row", "block": "block"}
_FORMATS = (
    *("float-quantized", "naive-quantized", "mixed-precision", "int-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
#: The two formats of 4-bit floats are told apart by the size of their groups.
_FP4 = {16: Fp4("nvfp4", "weight_packed", "weight_global_scale", True), 32: Fp4("mxfp4", "weight_packed")}
#: A group may be just a list of targets under one of these names.
_PRESETS = {
    "FP8": Scheme.of("tensor", "static"),
    "FP8_DYNAMIC": Scheme.of("row", "dynamic"),
    "FP8_BLOCK": Scheme.of("block", "dynamic", (128, 128)),
    "W4A16": Scheme.packed(Integers(4, 128, symmetric=True, in_words=True)),
    "W4A16_ASYM": Scheme.packed(Integers(4, 128, symmetric=False, in_words=True)),
    "W8A8": Scheme.packed(Integers(8, WHOLE_ROW, symmetric=True, in_words=False)),
    **dict.fromkeys(("NVFP4", "NVFP4A16"), Scheme.packed(_FP4[16])),
    **dict.fromkeys(("MXFP4", "MXFP4A16"), Scheme.packed(_FP4[32])),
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
    return combine(schemes, table, "config_groups")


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
    kind, bits = choice(weights, "type", ["int", "float"], "int"), choice(weights, "num_bits", [4, 8], 8)
    if kind == "int":
        return _integers(weights, bits, choice(weights, "strategy", ["tensor", "channel", "group"], implied))
    choice(weights, "symmetric", [True], True)
    if bits == 4:
        return Scheme.packed(_FP4[choice(weights, "group_size", _FP4)])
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
