"""Gemma 3's language model, alone or inside a checkpoint that also reads images."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..fields import Fields
from ..layers import Attention, Block, Embedding, Residual, RmsNorm
from ..layers.rope import RopeConfig
from ..model.config import ModelConfig
from ..tensors import UNQUANTIZED
from . import llama, qwen3, windowed, wrappers
from .family import Family
from .folder_style import FolderStyle, activation_name
from .gguf_style import GgufStyle
from .rope_settings import read_ropes
from .settings import read_activation, read_window, refuse_features, with_window
from .tensor_names import Tensors, with_one_taken_off
from .windowed import TwoRopes

MODULES = qwen3.MODULES | {
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    "blk.{}.post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}
#: These are transformers' defaults. Google's multimodal configs leave out every setting that equals one.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
#: llama.cpp knows the 27B model by its depth, and scales its attention differently.
_LAYERS_27B = 62


@dataclass(frozen=True)
class Gemma3(TwoRopes, qwen3.Qwen3):
    #: It multiplies the attention scores. None means `head_dim ** -0.5`.
    attention_scale: float | None = None

    def embedding(self) -> Embedding:
        return replace(super().embedding(), multiplier=self.hidden_size**0.5)

    def block(self, layer: int) -> Block:
        def norm(name: str) -> RmsNorm:
            return self.norm(f"blk.{layer}.{name}_norm")

        return (
            Residual(norm("attn"), self.attention(layer), norm("post_attention")),
            Residual(norm("ffn"), self.mlp(layer), norm("post_ffw")),
        )

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), scale=self.attention_scale or self.head_dim**-0.5)

    @property
    def max_positions(self) -> int:
        """Gemma's `max_seq_len` already includes the linear scaling of the full layers."""
        return self.max_seq_len if self.rope.scaling == "linear" else super().max_positions

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.attention_scale is not None and self.attention_scale <= 0:
            yield "the attention scale must be positive"


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("sliding_window", "layer_types"))
    window = read_window(fields, 4096)
    scalar = fields.get("query_pre_attn_scalar", float, 256.0)
    period = fields.get("sliding_window_pattern", int, 6)
    if min(scalar, period) <= 0:
        raise fields.error("query_pre_attn_scalar", "and sliding_window_pattern must be positive")
    config = llama.read_shape(fields, Gemma3, "gemma3_text", DEFAULTS, lambda *given: _ropes(*given)[0])
    config = with_window(config, fields, window, (i for i in range(config.layers) if (i + 1) % period))
    return replace(
        config,
        activation=read_activation(fields, "hidden_activation", "gelu_pytorch_tanh"),
        biases=llama.attention_biases(fields),
        attention_scale=scalar**-0.5,
        window_rope=_ropes(fields, config.head_dim)[1] if config.window else None,
    )


def _ropes(fields: Fields, head_dim: int) -> tuple[RopeConfig, RopeConfig]:
    return read_ropes(
        fields, head_dim, fields.get("rope_theta", float, 1e6), fields.get("rope_local_base_freq", float, 1e4)
    )


def _settings(config: Gemma3) -> dict[str, Any]:
    scalar = round(config.attention_scale**-2) if config.attention_scale else config.head_dim
    own = {"query_pre_attn_scalar": scalar, "hidden_activation": activation_name(config)}
    return own | windowed.settings(config)


def _complete(config: Gemma3) -> ModelConfig:
    width = config.hidden_size / config.heads if config.layers == _LAYERS_27B else config.head_dim
    return replace(config, attention_scale=width**-0.5)


def adapt(config: ModelConfig, tensors: Tensors) -> Tensors:
    """Gemma's norms multiply by one plus their weight. The sum is kept in f32, where it loses least."""
    return {
        name: tensor.map(lambda weight: weight.float() + 1, "f32")
        if name.endswith("norm.weight") and tensor.type.dtype in UNQUANTIZED
        else tensor
        for name, tensor in llama.adapt(config, tensors).items()
    }


def read_multimodal_config(fields: Fields) -> ModelConfig:
    config = read_config(fields.table("text_config"))
    return wrappers.tied_as_wrapper(config, fields, True)


def adapt_multimodal(config: ModelConfig, tensors: Tensors) -> Tensors:
    return adapt(config, wrappers.language_model(tensors, ("vision_tower", "multi_modal_projector")))


# Gemma's activations overflow f16.
_GGUF = GgufStyle(
    "gemma3", _complete, window_period=6, activation="gelu_tanh", dtype="bf16", handled=("attention_scale",)
)
_FOLDER = FolderStyle(settings=_settings, restore=lambda config, tensors: with_one_taken_off(tensors))
FAMILY = Family("Gemma3ForCausalLM", Gemma3, read_config, MODULES, adapt, _GGUF, folder=_FOLDER)
MULTIMODAL = Family(
    "Gemma3ForConditionalGeneration", Gemma3, read_multimodal_config, MODULES, adapt_multimodal
)
