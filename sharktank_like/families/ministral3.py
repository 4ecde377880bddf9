"""Ministral 3: Mistral with queries that grow past the original length. It may also read images."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..fields import Fields
from ..layers import Attention
from ..model.config import ModelConfig
from . import llama, llama_gguf, mistral, wrappers
from .family import Family
from .folder_style import FolderStyle
from .rope_tables import rope_table
from .settings import read_window, refuse_features, with_window

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_GROWTH = "llama_4_scaling_beta"


@dataclass(frozen=True)
class Ministral3(llama.Llama):
    #: Queries are multiplied by `1 + query_growth * ln(1 + position // rope.original_max_len)`.
    query_growth: float = 0.0

    def attention(self, layer: int) -> Attention:
        growth = (self.query_growth, self.rope.original_max_len) if self.query_growth else None
        return replace(super().attention(layer), query_growth=growth)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.query_growth and self.rope.original_max_len < 1:
            yield f"{_GROWTH} needs a RoPE scaling with an original length"


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("sliding_window",))
    table = fields.table("rope_parameters")
    growth = table.get(_GROWTH, float)
    rope = {
        key: value for key, value in table.values.items() if key not in (_GROWTH, "max_position_embeddings")
    }
    config = llama.read_shape(
        fields.with_values({"rope_parameters": rope}), Ministral3, "ministral3", _DEFAULTS
    )
    return with_window(
        replace(config, query_growth=growth), fields, read_window(fields, 0), range(config.layers)
    )


def _settings(config: Ministral3) -> dict[str, Any]:
    table = {"original_max_position_embeddings": config.max_seq_len, _GROWTH: config.query_growth}
    return {"rope_parameters": table | rope_table(config.rope, config.head_dim), "rope_scaling": None}


def read_wrapper(fields: Fields) -> ModelConfig:
    """Mistral Small 3.1 has the same wrapper around a plain Mistral."""
    text, readers = fields.table("text_config"), {"ministral3": read_config, "mistral": mistral.read_config}
    if (kind := text.get("model_type", str, "mistral")) not in readers:
        raise text.error("model_type", f"is {kind!r}. Supported: {', '.join(readers)}")
    return wrappers.tied_as_wrapper(readers[kind](text), fields, True)


_GGUF = replace(
    llama_gguf.STYLE,
    architecture="mistral3",
    settings={"attention.temperature_scale": "query_growth"},
    optional=("attention.temperature_scale",),
)
_FOLDER = FolderStyle(settings=_settings)
FAMILY = Family(
    "Ministral3ForCausalLM", Ministral3, read_config, llama.MODULES, llama.adapt, _GGUF, folder=_FOLDER
)
MULTIMODAL = Family(
    "Mistral3ForConditionalGeneration",
    Ministral3,
    read_wrapper,
    llama.MODULES,
    llama.adapt,
    separate=lambda config, tensors: wrappers.language_model(
        tensors, ("vision_tower", "multi_modal_projector")
    ),
)
