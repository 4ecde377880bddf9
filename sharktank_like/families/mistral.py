"""Mistral: Llama with a sliding window in every layer. Its GGUF files say that they are Llama."""

from __future__ import annotations

from ..fields import Fields
from ..model.config import ModelConfig
from . import llama, llama_gguf
from .family import Family
from .settings import read_window, refuse_features, with_window

_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 131072}


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("sliding_window", "layer_types"))
    if "num_key_value_heads" not in fields.nulls:  # A null means one for each head.
        fields = fields.with_defaults({"num_key_value_heads": 8})
    config = llama.read_shape(fields, llama.Llama, "mistral", _DEFAULTS)
    return with_window(config, fields, read_window(fields, 4096), range(config.layers))


FAMILY = Family(
    "MistralForCausalLM",
    llama.Llama,
    read_config,
    llama.MODULES,
    llama.adapt,
    llama_gguf.STYLE,
    torchtune_interleaves=True,
)
