"""Qwen3: Qwen2 without biases, and with a norm on each head of q and k."""

from __future__ import annotations

from dataclasses import replace

from ..fields import Fields
from ..layers import Attention
from ..model.config import ModelConfig
from . import llama, qwen2
from .family import Family
from .gguf_style import GgufStyle

MODULES = llama.MODULES | {
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
}


class Qwen3(llama.Llama):
    def attention(self, layer: int) -> Attention:
        norms = tuple(self.norm(f"blk.{layer}.attn_{part}_norm", self.head_dim) for part in "qk")
        return replace(super().attention(layer), head_norms=norms)


def read_config(fields: Fields) -> ModelConfig:
    config = qwen2.read_shape(fields.with_defaults({"head_dim": 128}), Qwen3, "qwen3")
    return replace(config, biases=llama.attention_biases(fields))


FAMILY = Family(
    "Qwen3ForCausalLM", Qwen3, read_config, MODULES, llama.adapt, GgufStyle("qwen3"), folder=qwen2.FOLDER
)
