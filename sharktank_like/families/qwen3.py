"""Qwen3: Qwen2 without biases, and with a norm on each head of q and k."""

from __future__ import annotations

from dataclasses import replace

from ..config import GROUPS, ModelConfig
from ..fields import Fields
from . import llama, qwen2
from .base import Family, GgufStyle

MODULES = llama.MODULES | {
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
}


def read_config(fields: Fields) -> ModelConfig:
    biases = GROUPS["attn_qkv"] + GROUPS["attn_output"] if fields.get("attention_bias", bool, False) else ()
    config = qwen2.read_shape(fields.with_defaults({"head_dim": 128}), "qwen3")
    return replace(complete(config), biases=biases)


def complete(config: ModelConfig) -> ModelConfig:
    return replace(config, qk_norm=True)


FAMILY = Family("Qwen3ForCausalLM", read_config, MODULES, llama.adapt, GgufStyle("qwen3", complete))
