"""Kimi K2 is DeepSeek V3 under another name, and K2.5 wraps it in a model that also reads images."""

from __future__ import annotations

from dataclasses import replace

from ..fields import Fields
from ..model.config import ModelConfig
from . import deepseek_v3, wrappers
from .tensor_names import Tensors, renamed

#: Its config is DeepSeek V3's, so that family reads and writes its GGUF files.
FAMILY = replace(deepseek_v3.FAMILY, gguf=None)


def _read_wrapper(fields: Fields) -> ModelConfig:
    return wrappers.tied_as_wrapper(FAMILY.read_config(fields.table("text_config")), fields, True)


def _separate(config: ModelConfig, tensors: Tensors) -> Tensors:
    # transformers renames the vision tower's layers when it saves, and catches these too.
    tensors = renamed(tensors, {"language_model.model.blocks.": "language_model.model.layers."})
    return FAMILY.separate(config, wrappers.language_model(tensors, ("vision_tower", "mm_projector")))


MULTIMODAL = replace(
    FAMILY,
    model_class="KimiK25ForConditionalGeneration",
    read_config=_read_wrapper,
    makers_code="modeling_kimi_k25.KimiK25ForConditionalGeneration",
    separate=_separate,
)
