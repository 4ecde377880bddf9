"""Qwen3-MoE: Qwen3 with experts, perhaps with dense layers among them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..fields import Fields
from ..layers.network import Branch
from ..model.config import ModelConfig
from . import llama, qwen3, sparse
from .family import Family
from .folder_style import FolderStyle
from .gguf_style import GgufStyle
from .settings import read_window, refuse_features, with_window

_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "num_key_value_heads": 4}


@dataclass(frozen=True)
class Qwen3Moe(sparse.Sparse, qwen3.Qwen3):
    #: Whether the weights of the chosen experts sum to one.
    normalized: bool = True
    dense_layers: tuple[int, ...] = ()

    def mlp(self, layer: int) -> Branch:
        if layer in self.dense_layers:
            return llama.Llama.mlp(self, layer)
        experts = self.mixture(layer)
        return replace(experts, routing=replace(experts.routing, normalized=self.normalized))


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("sliding_window", *sparse.KEYS))
    config = sparse.with_experts(llama.read_shape(fields, Qwen3Moe, "qwen3_moe", _DEFAULTS), fields, 128, 8)
    window = read_window(fields, 4096) if fields.get("use_sliding_window", bool, False) else 0
    config = with_window(config, fields, window, range(config.layers))
    step, size = fields.get("decoder_sparse_step", int, 1), fields.get("moe_intermediate_size", int, 768)
    if min(step, size) < 1:
        raise fields.error("decoder_sparse_step", "and moe_intermediate_size must be positive")
    dense = fields.get("mlp_only_layers", tuple[int, ...], ())
    return replace(
        config,
        expert_size=size,
        normalized=fields.get("norm_topk_prob", bool, False),
        dense_layers=tuple(i for i in range(config.layers) if i in dense or (i + 1) % step),
        biases=llama.attention_biases(fields),
    )


MODULES = qwen3.MODULES | sparse.modules("mlp", "gate")
_GGUF = GgufStyle("qwen3moe", settings=sparse.GGUF_KEYS | {"expert_feed_forward_length": "expert_size"})
_FOLDER = FolderStyle(
    sparse.FOLDER_KEYS
    | {"experts": "num_experts", "expert_size": "moe_intermediate_size", "normalized": "norm_topk_prob"},
    lambda config: {"use_sliding_window": bool(config.window), "mlp_only_layers": list(config.dense_layers)},
)
FAMILY = Family(
    "Qwen3MoeForCausalLM",
    Qwen3Moe,
    read_config,
    MODULES,
    llama.adapt,
    _GGUF,
    separate=sparse.by_expert,
    folder=_FOLDER,
)
