"""Llama 2, Llama 3.x, SmolLM2 and their relatives. Absent settings mean what they mean in transformers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..config import GROUPS, ModelConfig
from ..fields import Fields
from ..rope import SCALINGS, RopeConfig
from .base import Family, GgufStyle, Tensors, read_activation, refuse_features
from .rope_settings import read_rope

MODULES = {
    "token_embd": "model.embed_tokens",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
RopeReader = Callable[[Fields, int], RopeConfig]


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields)
    biases: tuple[str, ...] = ()
    if fields.get("attention_bias", bool, False):
        biases += GROUPS["attn_qkv"] + GROUPS["attn_output"]
    if fields.get("mlp_bias", bool, False):
        biases += GROUPS["ffn_gate_up"] + GROUPS["ffn_down"]
    return replace(read_shape(fields, "llama", _DEFAULTS), biases=biases)


def read_shape(
    fields: Fields, architecture: str, defaults: Mapping[str, Any], rope: RopeReader = read_rope
) -> ModelConfig:
    """The settings that most families spell as Llama does. `defaults` are those of the transformers class."""
    fields = fields.with_defaults(defaults)
    hidden, heads = fields.get("hidden_size", int), fields.get("num_attention_heads", int)
    head_dim = fields.get("head_dim", int, hidden // max(heads, 1))
    return ModelConfig(
        architecture=architecture,
        vocab_size=fields.get("vocab_size", int),
        hidden_size=hidden,
        intermediate_size=fields.get("intermediate_size", int),
        layers=fields.get("num_hidden_layers", int),
        heads=heads,
        kv_heads=fields.get("num_key_value_heads", int, heads),
        head_dim=head_dim,
        norm_eps=fields.get("rms_norm_eps", float),
        max_seq_len=fields.get("max_position_embeddings", int),
        rope=rope(fields, head_dim),
        tied_embeddings=fields.get("tie_word_embeddings", bool, False),
        activation=read_activation(fields, "hidden_act", "silu"),
    )


def adapt(config: ModelConfig, tensors: Tensors) -> Tensors:
    # Early checkpoints saved RoPE's frequencies. They follow from the config; transformers drops them too.
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(".rotary_emb.inv_freq")}


_LINEARS = tuple(name for group in GROUPS.values() for name in group)
GGUF = GgufStyle("llama", interleaved=True, biases=_LINEARS, scalings=tuple(SCALINGS))
FAMILY = Family("LlamaForCausalLM", read_config, MODULES, adapt, GGUF)
