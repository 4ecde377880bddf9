"""NVIDIA's Model Optimizer: `hf_quant_config.json`, or the same settings in `config.json`."""

from __future__ import annotations

from ...fields import Fields
from .fp4 import Fp4
from .scheme import Scheme, choice


def read(table: Fields) -> Scheme:
    if "quantization" in table:
        table = table.table("quantization")
    choice(table, "kv_cache_quant_algo", ["FP8"], "FP8")
    if isinstance(table.values.get("kv_cache_scheme"), str):
        choice(table, "kv_cache_scheme", ["FP8"])
    side = table.get("group_size", int, 0)
    schemes = {
        "FP8": Scheme.of("tensor", "static"),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme.of("row", "dynamic"),
        "FP8_PB_WO": Scheme.of("block", "wide", (side, side) if side > 0 else (128, 128)),
        "NVFP4": Scheme.packed(Fp4("nvfp4", "weight", "weight_scale_2")),
    }
    if (algorithm := choice(table, "quant_algo", schemes)) == "NVFP4":
        choice(table, "group_size", [16], 16)
    return schemes[algorithm]
