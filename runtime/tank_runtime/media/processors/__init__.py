"""How each family resizes a picture and writes it into a prompt. A family is a file, and a line below."""

from __future__ import annotations

from ...bundle.tower import Tower
from ...errors import SourceError
from .base import Processor
from .gemma import Gemma3, Gemma4
from .idefics3 import Idefics3
from .mistral3 import Mistral3
from .qwen3_vl import Qwen3VL

__all__ = ["Processor", "processor_for"]

_PROCESSORS: dict[str, type[Processor]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "mistral3": Mistral3,
    "qwen3_vl": Qwen3VL,
}


def processor_for(tower: Tower) -> Processor:
    """Refuses settings that tank would not follow."""
    if tower.kind not in _PROCESSORS:
        raise SourceError(f"This release cannot prepare pictures for a {tower.kind} tower. Upgrade tank.")
    return _PROCESSORS[tower.kind](tower)
