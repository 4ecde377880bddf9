"""How a family is written as a Hugging Face folder. It undoes what the family does to read one.

The writer reads the result back through the family, so a style that is incomplete is refused and not wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..model.config import ModelConfig
from .tensor_names import Tensors


@dataclass(frozen=True)
class FolderStyle:
    #: Maps fields of the config to their keys in config.json, beyond those that Llama has.
    keys: Mapping[str, str] = field(default_factory=dict)
    #: Returns the settings that are not just a field.
    settings: Callable[[Any], dict[str, Any]] = lambda config: {}
    #: Undoes `adapt` and `separate`, except that experts stay stacked. Each tensor of a quantized matrix has
    #: a row for each of the matrix's rows, so it can be moved and joined as the weights would be.
    restore: Callable[[Any, Tensors], Tensors] = lambda config, tensors: tensors
    #: Maps parts of the tensors' names to the checkpoint's own, as the last step.
    spellings: Mapping[str, str] = field(default_factory=dict)
    #: transformers or vLLM cannot load the matrices with these names quantized.
    unquantized: tuple[str, ...] = ()
    #: Brings a model from a GGUF file into a form that config.json can describe, or returns what it is given.
    prepare: Callable[[Any, Tensors], tuple[ModelConfig, Tensors]] = lambda config, tensors: (config, tensors)


def by_layer(config: ModelConfig, layers: tuple[int, ...], marked: Any, others: Any) -> list[Any]:
    return [marked if layer in layers else others for layer in range(config.layers)]


def window_types(config: ModelConfig) -> dict[str, list[str]]:
    return {"layer_types": by_layer(config, config.windowed_layers, "sliding_attention", "full_attention")}


def activation_name(config: ModelConfig) -> str:
    return {"gelu_tanh": "gelu_pytorch_tanh"}.get(config.activation, config.activation)
