"""Model families, by the `model_type` of their config.json. A new family is one file and one line here."""

from . import llama
from .base import Family

FAMILIES: dict[str, Family] = {
    "llama": llama.FAMILY,
}

__all__ = ["FAMILIES", "Family"]
