"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and perhaps a window in the later layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..fields import Fields
from ..model.config import ModelConfig
from ..tensor_names import QKV
from . import llama
from .family import Family
from .folder_style import FolderStyle, window_types
from .gguf_style import GgufStyle
from .settings import C, read_window, refuse_features, with_window

_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 32768}


def read_config(fields: Fields) -> ModelConfig:
    return replace(read_shape(fields, llama.Llama, "qwen2"), biases=QKV)


def read_shape(fields: Fields, cls: type[C], architecture: str) -> C:
    refuse_features(fields, supported=("sliding_window", "layer_types"))
    config = llama.read_shape(fields, cls, architecture, _DEFAULTS)
    window = read_window(fields, 4096) if fields.get("use_sliding_window", bool, False) else 0
    first = max(fields.get("max_window_layers", int, 28), 0)
    return with_window(config, fields, window, range(first, config.layers))


def _settings(config: ModelConfig) -> dict[str, Any]:
    return {"use_sliding_window": bool(config.window), **window_types(config)}


_GGUF = GgufStyle("qwen2", biases=QKV)
FOLDER = FolderStyle(settings=_settings)
FAMILY = Family(
    "Qwen2ForCausalLM", llama.Llama, read_config, llama.MODULES, llama.adapt, _GGUF, folder=FOLDER
)
