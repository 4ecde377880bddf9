"""MiniMax M2: Mixtral with a sigmoid router, a norm over all of q and of k, and RoPE on part of each head."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

from ..fields import Fields
from ..layers import Attention
from ..model.config import ModelConfig
from . import llama, mixtral, qwen3, sigmoid_routed, sparse
from .family import Family
from .folder_style import FolderStyle
from .gguf_style import GgufStyle
from .rope_settings import read_rope
from .settings import refuse_features, require
from .tensor_names import Tensors, in_blocks

_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 196608,
    "rope_theta": 5e6,
    "num_key_value_heads": 8,
}
#: transformers ignores these keys and computes as if they had these values.
_FIXED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
}


@dataclass(frozen=True)
class MiniMaxM2(sigmoid_routed.SigmoidRouted):
    shared_experts: int = 0

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), whole_norms=self.whole_norms(layer))


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("partial_rotary_factor", *sparse.KEYS))
    require(fields, _FIXED | sigmoid_routed.FIXED)
    if set(fields.get("attn_type_list", tuple[int, ...], ())) - {1}:
        raise fields.error("attn_type_list", "must be 1, for full attention, in each layer")
    head_dim = fields.get("head_dim", int, 128)
    own = {
        "head_dim": head_dim,
        "partial_rotary_factor": fields.get("rotary_dim", int, head_dim) / max(head_dim, 1),
    }
    rope = functools.partial(read_rope, partial=True)
    return sparse.with_experts(
        llama.read_shape(fields, MiniMaxM2, "minimax_m2", _DEFAULTS | own, rope), fields, 256, 8
    )


def _settings(config: MiniMaxM2) -> dict[str, Any]:
    return {
        "rotary_dim": config.rope.dim,
        "intermediate_size": config.expert_size or config.intermediate_size,
    }


def separate(config: MiniMaxM2, tensors: Tensors) -> Tensors:
    return mixtral.separate(config, sigmoid_routed.with_preference_as_bias(tensors))


MODULES = qwen3.MODULES | mixtral.MODULES | in_blocks({"exp_probs_b": "block_sparse_moe.e_score_correction"})
_GGUF = GgufStyle(
    "minimax-m2",
    dtype="bf16",
    settings=sigmoid_routed.GGUF_SIZES,
    read=functools.partial(sigmoid_routed.read_gguf, normalized=True),
    write=sigmoid_routed.write_gguf,
)
_FOLDER = FolderStyle(sparse.FOLDER_KEYS, _settings, spellings=sigmoid_routed.FOLDER.spellings)
FAMILY = Family(
    "MiniMaxM2ForCausalLM", MiniMaxM2, read_config, MODULES, llama.adapt, _GGUF,
    makers_code="modeling_minimax_m2.MiniMaxM2ForCausalLM", separate=separate, folder=_FOLDER,
)  # fmt: skip
