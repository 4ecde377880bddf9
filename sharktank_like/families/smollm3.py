"""SmolLM3: Llama with no RoPE in some layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..fields import Fields
from ..layers import Attention
from ..model.config import ModelConfig
from ..ops import RopeTable
from . import llama, llama_gguf
from .family import Family
from .folder_style import FolderStyle, by_layer, window_types
from .settings import read_window, refuse_features, with_window

_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class SmolLm3(llama.Llama):
    unrotated_layers: tuple[int, ...] = ()

    def attention(self, layer: int) -> Attention:
        attention, no_rope = super().attention(layer), RopeTable((0.0,) * (self.rope.dim // 2))
        return replace(attention, rope=no_rope) if layer in self.unrotated_layers else attention


def _without_rope_every(config: SmolLm3, interval: int = 4) -> SmolLm3:
    return replace(config, unrotated_layers=tuple(range(interval - 1, config.layers, interval)))


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("no_rope_layers", "sliding_window", "layer_types"))
    if "num_key_value_heads" not in fields.nulls:  # A null means one for each head.
        fields = fields.with_defaults({"num_key_value_heads": 4})
    config = llama.read_shape(fields, SmolLm3, "smollm3", _DEFAULTS)
    config.check(fields.where)
    if "no_rope_layers" in fields:
        # Despite its name, it marks the layers that do rotate.
        if len(rotates := fields.get("no_rope_layers", tuple[int, ...])) < config.layers:
            raise fields.error("no_rope_layers", "must have a value for each layer")
        config = replace(config, unrotated_layers=tuple(i for i in range(config.layers) if not rotates[i]))
    elif (interval := fields.get("no_rope_layer_interval", int, 4)) > 0:
        config = _without_rope_every(config, interval)
    else:
        raise fields.error("no_rope_layer_interval", "must be positive")
    window = read_window(fields, 0) if fields.get("use_sliding_window", bool, False) else 0
    biases = llama.attention_biases(fields) + llama.mlp_biases(fields)
    return replace(with_window(config, fields, window, config.unrotated_layers), biases=biases)


def _settings(config: SmolLm3) -> dict[str, Any]:
    rotates = by_layer(config, config.unrotated_layers, 0, 1)
    return {"no_rope_layers": rotates, "use_sliding_window": bool(config.window), **window_types(config)}


def _read_gguf(config: SmolLm3, fields: Fields, tensors: object) -> SmolLm3:
    rotates = fields.get("attention.rope_pattern", tuple[bool, ...], ())
    if any(mark == (layer % 4 == 3) for layer, mark in enumerate(rotates)):
        raise fields.error("attention.rope_pattern", "must leave out every fourth layer, as llama.cpp does")
    return config


_GGUF = replace(
    llama_gguf.STYLE,
    architecture="smollm3",
    complete=_without_rope_every,
    read=_read_gguf,
    biases=(),
    scalings=("default", "linear", "yarn"),
)
_FOLDER = FolderStyle(settings=_settings)
FAMILY = Family("SmolLM3ForCausalLM", SmolLm3, read_config, llama.MODULES, llama.adapt, _GGUF, folder=_FOLDER)
