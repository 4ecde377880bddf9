"""Runs tank bundles. Imports neither torch nor the compiler."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import TankError

if TYPE_CHECKING:
    from .completions.results import Completion, Score
    from .completions.stream import Stream
    from .embedding import Encoder
    from .model import KVCache, Model, load
    from .module import DeviceArray, Module, load_module
    from .text.tokenization.loading import load_tokenizer
    from .text.tokenization.tokenizer import Tokenizer

__all__ = [
    "Completion",
    "DeviceArray",
    "Encoder",
    "KVCache",
    "Model",
    "Module",
    "Score",
    "Stream",
    "TankError",
    "Tokenizer",
    "load",
    "load_module",
    "load_tokenizer",
]

#: Imported on first use, so that the error types and `tank --help` cost nothing.
_MODULES = {
    "Completion": "completions.results",
    "DeviceArray": "module",
    "Encoder": "embedding",
    "KVCache": "model",
    "Model": "model",
    "Module": "module",
    "Score": "completions.results",
    "Stream": "completions.stream",
    "Tokenizer": "text.tokenization.tokenizer",
    "load": "model",
    "load_module": "module",
    "load_tokenizer": "text.tokenization.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
