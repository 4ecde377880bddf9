"""Model families, by the `model_type` of their config.json. A new family is one file and one line here."""

from . import gemma3, llama, mistral, phi3, qwen2, qwen3
from .base import Family, GgufStyle

FAMILIES: dict[str, Family] = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "phi3": phi3.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma3": gemma3.MULTIMODAL,
}

__all__ = ["FAMILIES", "Family", "GgufStyle"]
