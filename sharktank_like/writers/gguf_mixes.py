"""The type that llama.cpp's quantizer gives each matrix, for each of its mixes such as Q4_K_M."""

from __future__ import annotations

from collections.abc import Mapping

import gguf

from ..model.config import ModelConfig

#: Most matrices of a mix have this type.
MIXES = {
    **{name: name for name in ("q8_0", "q6_k", "q4_0", "iq4_nl", "iq4_xs", "q2_k")},
    **{"q5_k_m": "q5_k", "q4_k_m": "q4_k", "q4_k_s": "q4_k", "q3_k_m": "q3_k", "mxfp4": "q8_0"},
}
#: A type that needs rows in 256s gives way to one that needs them in 32s.
_FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "iq4_xs": "iq4_nl",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
#: llama.cpp knows a model of 70B by its depth.
_LAYERS_70B = 80


def ggml_type(kind: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[kind.upper()]


def bits_of(kind: str) -> float:
    values, size = gguf.GGML_QUANT_SIZES[ggml_type(kind)]
    return 8 * size / values


def fitting(kind: str, inputs: int) -> str:
    """Returns `kind`, or what llama.cpp takes in its place for rows of this length."""
    choices = (kind, _FALLBACKS.get(kind, kind), "f16")
    return next(each for each in choices if inputs % gguf.GGML_QUANT_SIZES[ggml_type(each)][0] == 0)


def mix_types(mix: str, config: ModelConfig, inputs: Mapping[str, int]) -> dict[str, str]:
    """`inputs` gives the row length of each matrix, by its name in GGUF and in the order of the layers."""
    values = [name for name in inputs if name.split(".")[-2] in _VALUES]
    head = "output.weight" if "output.weight" in inputs else "token_embd.weight"
    experts, types = max(config.stacks.values(), default=0), {}
    for name, length in inputs.items():
        role, kind = name.split(".")[-2], MIXES[mix]
        if mix in ("q8_0", "mxfp4"):
            kind = "mxfp4" if mix == "mxfp4" and role.endswith("_exps") else kind
        elif role == "per_layer_model_proj":
            kind = "bf16"
        elif name == head:
            kind = "q6_k" if fitting(kind, length) == kind else "q8_0"
        elif experts == 8 and (name in values or role == "attn_k"):
            kind = "q8_0"
        elif name in values:
            kind = _for_values(mix, values.index(name), len(values), config)
        elif role.startswith("ffn_down"):
            kind = _for_down(mix, int(name.split(".")[1]), config.layers)
        elif role == "attn_output" and experts == 8:
            kind = kind if mix in ("q4_0", "q6_k") else "q5_k"
        elif role == "attn_output":
            kind = {"q2_k": "q3_k", "q3_k_m": "q4_k"}.get(mix, kind)
        types[name] = fitting(kind, length)
    return types


def _for_values(mix: str, index: int, count: int, config: ModelConfig) -> str:
    shared = config.heads // config.kv_heads >= 4
    kind = {
        "q2_k": "q4_k" if shared else "q3_k",
        "q3_k_m": "q5_k" if index < 2 else "q4_k",
        "q4_k_s": index < 4 and "q5_k",
        **dict.fromkeys(("iq4_nl", "iq4_xs"), shared and "q5_k"),
        **dict.fromkeys(("q4_k_m", "q5_k_m"), _gets_more_bits(index, count) and "q6_k"),
    }.get(mix) or MIXES[mix]
    is_70b = config.layers == _LAYERS_70B and config.heads != config.kv_heads
    return "q5_k" if is_70b and kind in ("q3_k", "q4_k") else str(kind)


def _for_down(mix: str, layer: int, layers: int) -> str:
    kind = {
        "q2_k": "q3_k",
        "q3_k_m": "q5_k" if layer < layers // 16 else "q4_k",
        **dict.fromkeys(("q4_k_s", "iq4_nl", "iq4_xs"), layer < layers // 8 and "q5_k"),
        **dict.fromkeys(("q4_k_m", "q5_k_m"), _gets_more_bits(layer, layers) and "q6_k"),
    }.get(mix)
    return str(kind or MIXES[mix])


def _gets_more_bits(index: int, count: int) -> bool:
    """True in the first and the last eighth, and for every third in between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2
