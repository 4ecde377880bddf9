"""compressed-tensors, as llm-compressor writes it."""

from __future__ import annotations

from ...fields import Fields
from .scheme import Scheme, choice, combine, read_block, refuse

_SCALINGS = {"tensor": "tensor", "channel": "row", "block": "block"}
#: A group may be just a list of targets under one of these names.
_PRESETS = {
    "FP8": Scheme.of("tensor", "static"),
    "FP8_DYNAMIC": Scheme.of("row", "dynamic"),
    "FP8_BLOCK": Scheme.of("block", "dynamic", (128, 128)),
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
        choice(table, "format", ["float-quantized", "naive-quantized", "mixed-precision"])
    return combine(schemes, table, "config_groups")


def _group(groups: Fields, name: str) -> Scheme:
    if isinstance(groups.values[name], list):
        if name.upper() not in _PRESETS:
            raise groups.error(name, f"is not supported. Supported: {', '.join(_PRESETS)}")
        return _PRESETS[name.upper()]
    group = groups.table(name)
    refuse(group, "output_activations")
    weights = _fp8(group.table("weights"))
    choice(weights, "dynamic", [False], False)
    implied = {0: "tensor", -1: "channel"}.get(weights.get("group_size", int, 0), "group")
    scaling = _SCALINGS[choice(weights, "strategy", _SCALINGS, implied)]
    block = read_block(weights, "block_structure") if scaling == "block" else None
    if "input_activations" not in group:
        return Scheme.of(scaling, "wide", block)
    inputs = _fp8(group.table("input_activations"))
    dynamic = inputs.get("dynamic", bool, False)
    choice(inputs, "strategy", ["tensor", "token", "group"] if dynamic else ["tensor"], "tensor")
    return Scheme.of(scaling, "dynamic" if dynamic else "static", block)


def _fp8(arguments: Fields) -> Fields:
    choice(arguments, "type", ["float"], "int")
    choice(arguments, "num_bits", [8], 8)
    choice(arguments, "symmetric", [True], True)
    return arguments
