"""Mistral: Llama with a sliding window in every layer. Its GGUF files say that they are Llama."""

from __future__ import annotations

from ..config import ModelConfig
from ..fields import Fields
from . import llama
from .base import Family, read_window, refuse_features, with_window


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("sliding_window", "layer_types"))
    config = llama.read_shape(fields, "mistral")
    return with_window(config, fields, read_window(fields, 4096), range(config.layers))


FAMILY = Family("MistralForCausalLM", read_config, llama.MODULES, llama.adapt, llama.GGUF)
