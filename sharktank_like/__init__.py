"""Torch models, their quantization, and the files that hold them.

The names here are all that a model's author needs. Each is imported on first use, as that imports torch.
"""

import importlib
from typing import Any

_NAMES = {
    "families.registry": ["register_family"],
    "families.family": ["Family"],
    "families.llama": ["LLAMA", "Llama"],
    "fields": ["Fields"],
    "model.config": ["ModelConfig"],
    "layers": [
        "Attention",
        "GatedMlp",
        "Matrix",
        "ModelContext",
        "Projection",
        "Residual",
        "RmsNorm",
        "Step",
    ],
    "layers.network": ["Branch", "Sublayer"],
    "ops": ["Op"],
    "ops.batching": ["POSITION", "ROWS"],
    "tensors": ["TensorType"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
