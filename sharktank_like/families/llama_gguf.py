"""Llama as llama.cpp stores it. Its converter saves Mistral in the same way, but drops the sliding window."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..fields import Fields
from ..layers.rope import SCALINGS
from ..model.config import ModelConfig
from ..tensor_names import LINEARS
from .gguf_style import GgufStyle
from .tensor_names import Tensors

_WINDOW = "attention.sliding_window"


def _is_first_mistral(config: ModelConfig) -> bool:
    """Mistral 7B v0.1 has a window of 4,096. The later versions have none, and a larger RoPE base."""
    sizes = config.layers, config.hidden_size, config.intermediate_size, config.kv_heads, config.max_seq_len
    alike = sizes == (32, 4096, 14336, 8, 32768) and config.rope.theta == 1e4
    return alike and config.architecture in ("llama", "mistral")


def _read(config: ModelConfig, fields: Fields, tensors: object) -> ModelConfig:
    if _is_first_mistral(config) and _WINDOW not in fields:
        return replace(config, window=4096, windowed_layers=tuple(range(config.layers)))
    return config


def _write(config: ModelConfig, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """A model that only looks like that Mistral must say that it has no window."""
    return {_WINDOW: 0} if _is_first_mistral(config) and not config.window else {}, tensors


STYLE = GgufStyle(
    "llama", interleaved=True, biases=LINEARS, scalings=tuple(SCALINGS), read=_read, write=_write
)
