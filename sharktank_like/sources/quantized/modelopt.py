"""NVIDIA's Model Optimizer: `hf_quant_config.json`, or the same settings in `config.json`."""

from __future__ import annotations

from dataclasses import replace

from ...fields import Fields
from .fp4 import Fp4
from .scheme import MXFP8, Scheme, choice, combine

_MIXED = "MIXED_PRECISION"
_NVFP4, _MXFP4 = (
    Scheme.packed(Fp4("nvfp4", "weight", "weight_scale_2")),
    Scheme.packed(Fp4("mxfp4", "weight")),
)
#: Each of these algorithms has one size of group.
_GROUPED = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), (_NVFP4, 16)),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), (_MXFP4, 32)),
    "MXFP8": (MXFP8, 32),
}
_CACHES = ("FP8", "NVFP4", "FP8_K_NVFP4_V", _MIXED)


def read(table: Fields) -> Scheme:
    if "quantization" in table:
        table = table.table("quantization")
    key = "kv_cache_scheme" if isinstance(table.values.get("kv_cache_scheme"), str) else "kv_cache_quant_algo"
    cache, layers = choice(table, key, _CACHES, "FP8"), table.table("quantized_layers")
    if table.get("quant_algo", str) != _MIXED:
        scheme = _scheme(table)
    elif layers.values:
        # A module's tensors tell which of the listed algorithms it has.
        scheme = combine([_scheme(layers.table(name)) for name in layers.values])
    else:
        raise table.error("quantized_layers", f"is missing, which {_MIXED} needs")
    return replace(scheme, kv_in_fp8=cache == "FP8")


def _scheme(table: Fields) -> Scheme:
    side = table.get("group_size", int, 0)
    schemes = {
        "FP8": Scheme.of("tensor", "static"),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme.of("row", "dynamic"),
        "FP8_PB_WO": Scheme.of("block", "wide", (side, side) if side > 0 else (128, 128)),
    }
    if (algorithm := choice(table, "quant_algo", [*schemes, *_GROUPED])) in schemes:
        return schemes[algorithm]
    scheme, group = _GROUPED[algorithm]
    choice(table, "group_size", [group], group)
    return scheme
