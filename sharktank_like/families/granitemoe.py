"""Granite MoE: Llama with experts, perhaps a shared one, and multipliers in four places."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..config import ModelConfig
from ..fields import Fields
from ..layers import Attention, Embedding, Experts, GatedMlp, Projection
from . import llama, sparse
from .base import Family, Tensors, refuse_features, split_fused

_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
#: Each is a key of config.json and a field, by GGUF's key.
_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
_SPELLINGS = {
    "block_sparse_moe.input_linear.": "block_sparse_moe.experts.gate_up_proj.",
    "block_sparse_moe.output_linear.": "block_sparse_moe.experts.down_proj.",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}


@dataclass(frozen=True)
class GraniteMoe(sparse.Sparse):
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    #: Multiplies the attention scores, in place of `head_dim ** -0.5`.
    attention_multiplier: float = 1.0
    #: Divides the logits.
    logits_scaling: float = 1.0
    #: The inner size of the shared expert. 0 is none.
    shared_size: int = 0

    def embedding(self) -> Embedding:
        return replace(super().embedding(), multiplier=self.embedding_multiplier)

    def attention(self, layer: int) -> Attention:
        return replace(
            super().attention(layer), scale=self.attention_multiplier, multiplier=self.residual_multiplier
        )

    def mixture(self, layer: int) -> Experts:
        experts, multiplier = super().mixture(layer), self.residual_multiplier
        shared = GatedMlp(
            layer, self.hidden_size, self.shared_size, self.activation, (), "_shexp", multiplier
        )
        routing = replace(experts.routing, scale=multiplier)
        return replace(experts, routing=routing, shared=shared if self.shared_size else None)

    def head(self) -> Projection:
        return replace(super().head(), multiplier=1 / self.logits_scaling)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from (f"{name} must be positive" for name in _MULTIPLIERS.values() if getattr(self, name) <= 0)
        if not 0 <= self.shared_size <= 2**20:
            yield f"the shared expert's size is {self.shared_size}, and must be from 0 to {2**20}"


def read_config(fields: Fields, shared: bool = False) -> ModelConfig:
    refuse_features(fields, supported=(*_MULTIPLIERS.values(), *sparse.KEYS))
    config = sparse.with_experts(llama.read_shape(fields, GraniteMoe, "granitemoe", _DEFAULTS), fields, 8, 2)
    return replace(
        config,
        **{key: fields.get(key, float, 1.0) for key in _MULTIPLIERS.values()},
        shared_size=fields.get("shared_intermediate_size", int, 0) if shared else 0,
        biases=llama.attention_biases(fields),
    )


def separate(config: GraniteMoe, tensors: Tensors) -> Tensors:
    return sparse.by_expert(config, sparse.renamed(tensors, _SPELLINGS))


def adapt(config: GraniteMoe, tensors: Tensors) -> Tensors:
    halves = dict.fromkeys(("gate_proj", "up_proj"), config.shared_size)
    return split_fused(tensors, {"input_linear": halves} if config.shared_size else {})


MODULES = llama.MODULES | sparse.modules("block_sparse_moe", "router.layer")
MODULES |= {
    f"blk.{{}}.ffn_{ours}_shexp": f"model.layers.{{}}.shared_mlp.{theirs}"
    for ours, theirs in (("gate", "gate_proj"), ("up", "up_proj"), ("down", "output_linear"))
}
_GGUF = replace(
    llama.GGUF,
    architecture="granitemoe",
    settings=sparse.GGUF_KEYS | _MULTIPLIERS | {"expert_shared_feed_forward_length": "shared_size"},
    optional=("embedding_scale", "residual_scale", "expert_shared_feed_forward_length"),
)
FAMILY = Family("GraniteMoeForCausalLM", GraniteMoe, read_config, MODULES, adapt, _GGUF, separate=separate)
SHARED = replace(
    FAMILY, model_class="GraniteMoeSharedForCausalLM", read_config=functools.partial(read_config, shared=True)
)
