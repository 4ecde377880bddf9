"""Llama 2, Llama 3.x, SmolLM2 and their relatives. Absent settings mean what they mean in transformers."""

from __future__ import annotations

from ..config import GROUPS, ModelConfig
from ..fields import Fields
from .base import Family, Tensors, read_activation, read_rope, refuse_features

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


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields)
    hidden, heads = fields.get("hidden_size", int), fields.get("num_attention_heads", int)
    head_dim = fields.get("head_dim", int, hidden // max(heads, 1))
    biases: tuple[str, ...] = ()
    if fields.get("attention_bias", bool, False):
        biases += GROUPS["attn_qkv"] + GROUPS["attn_output"]
    if fields.get("mlp_bias", bool, False):
        biases += GROUPS["ffn_gate_up"] + GROUPS["ffn_down"]
    return ModelConfig(
        architecture="llama",
        vocab_size=fields.get("vocab_size", int),
        hidden_size=hidden,
        intermediate_size=fields.get("intermediate_size", int),
        layers=fields.get("num_hidden_layers", int),
        heads=heads,
        kv_heads=fields.get("num_key_value_heads", int, heads),
        head_dim=head_dim,
        norm_eps=fields.get("rms_norm_eps", float),
        max_seq_len=fields.get("max_position_embeddings", int),
        rope=read_rope(fields, head_dim, default_theta=10000.0),
        tied_embeddings=fields.get("tie_word_embeddings", bool, False),
        activation=read_activation(fields, "hidden_act", "silu"),
        biases=biases,
    )


def adapt(config: ModelConfig, tensors: Tensors) -> Tensors:
    # Early checkpoints saved RoPE's frequencies. They follow from the config; transformers drops them too.
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(".rotary_emb.inv_freq")}


FAMILY = Family("LlamaForCausalLM", read_config, MODULES, adapt)
