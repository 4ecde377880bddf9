"""The language model of Idefics 3 and SmolVLM, which is a Llama."""

from __future__ import annotations

from dataclasses import replace

from ..fields import Fields
from ..model.config import ModelConfig
from . import llama, wrappers
from .family import Family
from .tensor_names import Tensors, renamed


def _read_config(fields: Fields) -> ModelConfig:
    text = fields.table("text_config")
    if (kind := text.get("model_type", str, "llama")) != "llama":
        raise text.error("model_type", f"is {kind!r}. Supported: llama")
    return wrappers.tied_as_wrapper(llama.read_config(text), fields, False)


def _separate(config: ModelConfig, tensors: Tensors) -> Tensors:
    text = renamed(tensors, {"model.text_model.": "model."})
    return wrappers.language_model(text, ("vision_model", "connector"))


FAMILY = Family(
    "Idefics3ForConditionalGeneration",
    llama.Llama,
    _read_config,
    llama.MODULES,
    llama.adapt,
    separate=_separate,
)
SMOLVLM = replace(FAMILY, model_class="SmolVLMForConditionalGeneration")
