"""Llama 2, Llama 3.x, SmolLM2 and their relatives. Absent settings mean what they mean in transformers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..fields import Fields
from ..layers import Attention, Block, GatedMlp, Residual, RmsNorm
from ..layers.network import Branch
from ..layers.rope import RopeConfig
from ..model.config import ModelConfig
from ..tensor_names import DOWN, GATE_UP, OUTPUT, QKV
from . import llama_gguf
from .family import Family
from .rope_settings import read_rope
from .settings import C, read_activation, refuse_features
from .tensor_names import Tensors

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


class Llama(ModelConfig):
    def block(self, layer: int) -> Block:
        return (
            Residual(self.norm(f"blk.{layer}.attn_norm"), self.attention(layer)),
            Residual(self.norm(f"blk.{layer}.ffn_norm"), self.mlp(layer)),
        )

    def attention(self, layer: int) -> Attention:
        return Attention(
            layer,
            self.hidden_size,
            self.heads,
            self.kv_heads,
            self.head_dim,
            self.rope_of(layer).table(),
            scale=self.head_dim**-0.5,
            window=self.window if layer in self.windowed_layers else 0,
            biases=self.biases,
        )

    def whole_norms(self, layer: int) -> tuple[RmsNorm, ...]:
        """Returns one norm over all heads of q and one over those of k, for the families that have them."""
        sizes = {"q": self.heads * self.head_dim, "k": self.kv_heads * self.head_dim}
        return tuple(self.norm(f"blk.{layer}.attn_{part}_norm", size) for part, size in sizes.items())

    def mlp(self, layer: int) -> Branch:
        return GatedMlp(layer, self.hidden_size, self.intermediate_size, self.activation, self.biases)


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields)
    biases = attention_biases(fields) + mlp_biases(fields)
    return replace(read_shape(fields, Llama, "llama", _DEFAULTS), biases=biases)


def attention_biases(fields: Fields) -> tuple[str, ...]:
    return QKV + OUTPUT if fields.get("attention_bias", bool, False) else ()


def mlp_biases(fields: Fields) -> tuple[str, ...]:
    return GATE_UP + DOWN if fields.get("mlp_bias", bool, False) else ()


def read_shape(
    fields: Fields, cls: type[C], architecture: str, defaults: Mapping[str, Any], rope: RopeReader = read_rope
) -> C:
    """Reads the settings that most families spell as Llama does. `defaults` are transformers' own."""
    fields = fields.with_defaults(defaults)
    hidden, heads = fields.get("hidden_size", int), fields.get("num_attention_heads", int)
    head_dim = fields.get("head_dim", int, hidden // max(heads, 1))
    return cls(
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


FAMILY = LLAMA = Family(
    "LlamaForCausalLM", Llama, read_config, MODULES, adapt, llama_gguf.STYLE, torchtune_interleaves=True
)
