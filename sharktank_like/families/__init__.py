"""Model families, by the `model_type` of their config.json. A new family is one file and one line here."""

import dataclasses

from ..fields import Fields
from ..model.config import ModelConfig
from . import (
    deepseek_v3,
    flagged,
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
from .base import Family, GgufStyle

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
}


def read_saved_config(table: Fields) -> ModelConfig:
    """From a parameter file or a preset, which hold the fields of the family's own class."""
    if (name := table.get("architecture", str)) not in FAMILIES:
        raise table.error("architecture", f"is {name!r}. Use {', '.join(FAMILIES)}")
    cls = FAMILIES[name].config_class
    own = {field.name for field in dataclasses.fields(cls)}
    config: ModelConfig = table.build(
        flagged.Flagged if table.values.keys() & set(flagged.FLAGS) - own else cls
    )
    config.check(table.where)
    # Flags that only say what the family is like are dropped.
    plain = cls(**{key: getattr(config, key) for key in own})
    return plain if plain.network == config.network else config


__all__ = ["FAMILIES", "Family", "GgufStyle", "read_saved_config"]
