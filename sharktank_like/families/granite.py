"""Granite: Llama with multipliers on its embedding, its branches, its scores and its logits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..fields import Fields
from ..layers import Attention, Embedding, GatedMlp, Projection
from ..layers.network import Branch
from ..model.config import ModelConfig
from . import llama, llama_gguf
from .family import Family
from .folder_style import FolderStyle
from .settings import C, refuse_features

_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
#: Maps GGUF's keys to our fields, which have the names that config.json uses.
_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
_USES_ROPE = "rope.scaling.finetuned"
_LEFT_OVER = (
    "expert_shared_feed_forward_length",
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"),
)


@dataclass(frozen=True)
class Granite(llama.Llama):
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    #: It multiplies the attention scores, in place of `head_dim ** -0.5`.
    attention_multiplier: float = 1.0
    #: It divides the logits.
    logits_scaling: float = 1.0

    def embedding(self) -> Embedding:
        return replace(super().embedding(), multiplier=self.embedding_multiplier)

    def attention(self, layer: int) -> Attention:
        return replace(
            super().attention(layer),
            scale=self.attention_multiplier,
            output_multiplier=self.residual_multiplier,
        )

    def mlp(self, layer: int) -> Branch:
        sizes = self.hidden_size, self.intermediate_size
        return GatedMlp(
            layer, *sizes, self.activation, self.biases, output_multiplier=self.residual_multiplier
        )

    def lm_head(self) -> Projection:
        return replace(super().lm_head(), multiplier=1 / self.logits_scaling)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from (f"{name} must be positive" for name in _MULTIPLIERS.values() if getattr(self, name) <= 0)


def read_shape(fields: Fields, cls: type[C], architecture: str, supported: tuple[str, ...] = ()) -> C:
    refuse_features(fields, supported=(*_MULTIPLIERS.values(), *supported))
    multipliers: dict[str, Any] = {key: fields.get(key, float, 1.0) for key in _MULTIPLIERS.values()}
    config = llama.read_shape(fields, cls, architecture, _DEFAULTS)
    return replace(config, **multipliers, biases=llama.attention_biases(fields))


def read_config(fields: Fields) -> ModelConfig:
    config = read_shape(fields, Granite, "granite")
    return replace(config, biases=config.biases + llama.mlp_biases(fields))


def _read_gguf(config: Granite, fields: Fields, tensors: object) -> Granite:
    """A Granite 4.0 without Mamba layers is saved as a Granite 3, with keys left over from its class."""
    for key in _LEFT_OVER:
        fields.get(key, int, 0)
    if not fields.get(_USES_ROPE, bool, True):
        raise fields.error(_USES_ROPE, "is false, which turns RoPE off in a Granite and is not supported")
    return config


GGUF = replace(
    llama_gguf.STYLE,
    architecture="granite",
    settings=_MULTIPLIERS,
    optional=("embedding_scale", "residual_scale"),
    read=_read_gguf,
)
FOLDER = FolderStyle({name: name for name in _MULTIPLIERS.values()})
FAMILY = Family("GraniteForCausalLM", Granite, read_config, llama.MODULES, llama.adapt, GGUF, folder=FOLDER)
