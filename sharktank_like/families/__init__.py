"""Model families, by the `model_type` of their config.json. A new family is one file and one line here."""

from . import (
    deepseek_v3,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    granitemoe,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from .family import Family
from .gguf_style import GgufStyle

FAMILIES: dict[str, Family] = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "phi3": phi3.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma3": gemma3.MULTIMODAL,
    "gemma4_text": gemma4.FAMILY,
    "gemma4": gemma4.MULTIMODAL,
    "mixtral": mixtral.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "granitemoeshared": granitemoe.SHARED,
    "gpt_oss": gpt_oss.FAMILY,
    "granite": granite.FAMILY,
    "smollm3": smollm3.FAMILY,
    "ministral3": ministral3.FAMILY,
    "mistral3": ministral3.MULTIMODAL,
    "olmo3": olmo3.FAMILY,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_5": qwen3_5.multimodal(qwen3_5.FAMILY),
    "qwen3_5_moe_text": qwen3_5.SPARSE,
    "qwen3_5_moe": qwen3_5.multimodal(qwen3_5.SPARSE),
    "deepseek_v3": deepseek_v3.FAMILY,
    "glm4_moe_lite": deepseek_v3.GLM,
    "deepseek_v32": deepseek_v3.indexed.FAMILY,
    "glm_moe_dsa": deepseek_v3.indexed.GLM,
}

__all__ = ["FAMILIES", "Family", "GgufStyle"]
