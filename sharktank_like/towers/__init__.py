"""The kinds of tower. A new kind is one file and one line here."""

from . import gemma3, gemma4, gemma4_unified, idefics3, mistral3, qwen3_vl
from .kind import TowerKind

TOWERS: dict[str, TowerKind] = {
    "idefics3": idefics3.KIND,
    "qwen3_vl": qwen3_vl.KIND,
    "gemma3": gemma3.KIND,
    "gemma4": gemma4.KIND,
    "gemma4_unified": gemma4_unified.KIND,
    "mistral3": mistral3.KIND,
}

__all__ = ["TOWERS", "TowerKind"]
