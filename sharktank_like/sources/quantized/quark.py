"""AMD's Quark."""

from __future__ import annotations

from ...fields import Fields
from .scheme import Scheme, choice, combine, read_block, refuse

_SCALINGS = {"per_tensor": "tensor", "per_channel": "row", "per_block": "block"}


def read(table: Fields) -> Scheme:
    refuse(table, "softmax_quant_spec")
    choice(table.table("export"), "weight_format", ["real_quantized"], "real_quantized")
    _refuse_online_rotation(table)
    layers = [table.table("global_quant_config")]
    for key in ("layer_type_quant_config", "layer_quant_config", "kv_cache_quant_config"):
        layers += [table.table(key).table(name) for name in table.table(key).values]
    for layer in layers:
        refuse(layer, "bias")
        # The output scales of k and v are the KV scales. Any other output scale is refused as unread.
        if "output_tensors" in layer:
            outputs = _fp8(layer, "output_tensors")
            choice(outputs, "qscheme", ["per_tensor"])
            choice(outputs, "is_dynamic", [False], False)
    schemes = [_layer(layer) for layer in layers if "weight" in layer or "input_tensors" in layer]
    return combine(schemes)


def _layer(layer: Fields) -> Scheme:
    weight = _fp8(layer, "weight")
    scaling = _SCALINGS[choice(weight, "qscheme", _SCALINGS)]
    if scaling == "row":
        choice(weight, "ch_axis", [0, -2])
    block = read_block(weight, "block_size") if scaling == "block" else None
    if "input_tensors" not in layer:
        return Scheme.of(scaling, "wide", block)
    inputs = _fp8(layer, "input_tensors")
    if inputs.get("is_dynamic", bool, False):
        return Scheme.of(scaling, "dynamic", block)
    choice(inputs, "qscheme", ["per_tensor"])
    return Scheme.of(scaling, "static", block)


def _fp8(layer: Fields, key: str) -> Fields:
    spec = layer.table(key)
    choice(spec, "dtype", ["fp8_e4m3"])
    choice(spec, "symmetric", [True], True)
    return spec


def _refuse_online_rotation(table: Fields) -> None:
    """Other algorithms are folded into the weights. These rotate activations as the model runs."""
    algorithms = table.values.get("algo_config", [])
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        refuse(Fields(algorithm, table.where, "algo_config."), "r3", "r4", "online_r1_rotation")
