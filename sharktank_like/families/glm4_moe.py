"""GLM-4.5 to 4.7: DeepSeek V3's experts after plain attention, which rotates half of each head."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

from ..fields import Fields
from ..layers import Attention
from ..model.config import ModelConfig
from ..tensor_names import QKV
from . import llama, qwen3, sigmoid_routed
from .family import Family
from .gguf_style import GgufStyle
from .rope_settings import read_rope
from .settings import refuse_features

_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "num_key_value_heads": 8}
_EXPERTS = {"experts": 128, "chosen_experts": 8, "expert_size": 1408}


@dataclass(frozen=True)
class Glm4Moe(sigmoid_routed.SigmoidRouted, qwen3.Qwen3):
    #: Whether each head of q and of k has a norm.
    norms_heads: bool = False

    def attention(self, layer: int) -> Attention:
        attention = super().attention(layer)
        return attention if self.norms_heads else replace(attention, head_norms=())


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("partial_rotary_factor",))
    defaults, rope = _DEFAULTS | {"partial_rotary_factor": 0.5}, functools.partial(read_rope, partial=True)
    config = sigmoid_routed.with_routing(
        llama.read_shape(fields, Glm4Moe, "glm4_moe", defaults, rope), fields, _EXPERTS
    )
    return replace(
        sigmoid_routed.with_first_dense(config, fields.get("first_k_dense_replace", int, 1)),
        norms_heads=fields.get("use_qk_norm", bool, False),
        biases=QKV if fields.get("attention_bias", bool, False) else (),
    )


def _settings(config: Glm4Moe) -> dict[str, Any]:
    return sigmoid_routed.folder_settings(config) | {
        "partial_rotary_factor": config.rope.dim / config.head_dim
    }


def _read_gguf(config: Glm4Moe, fields: Fields, tensors: dict[str, Any]) -> Glm4Moe:
    # The language model of GLM-4.5V shares RoPE out among three axes. Text has the same position on all.
    fields.get("rope.dimension_sections", tuple[int, ...], ())
    config = sigmoid_routed.read_gguf(config, fields, tensors)
    return replace(config, norms_heads="blk.0.attn_q_norm.weight" in tensors)


MODULES = qwen3.MODULES | sigmoid_routed.modules("mlp")
_GGUF = GgufStyle(
    "glm4moe",
    biases=QKV,
    dtype="bf16",
    settings=sigmoid_routed.GGUF_KEYS,
    optional=tuple(sigmoid_routed.GGUF_OPTIONAL),
    names={".ffn_norm.weight": ".post_attention_norm.weight"},
    read=_read_gguf,
    write=sigmoid_routed.write_gguf,
    handled=("dense_layers", "normalized", "norms_heads"),
    lacks=sigmoid_routed.gguf_lacks,
)
_FOLDER = replace(
    sigmoid_routed.FOLDER, keys=sigmoid_routed.KEYS | {"norms_heads": "use_qk_norm"}, settings=_settings
)
FAMILY = Family(
    "Glm4MoeForCausalLM", Glm4Moe, read_config, MODULES, llama.adapt, _GGUF,
    separate=sigmoid_routed.separate, mtp=sigmoid_routed.mtp, folder=_FOLDER,
)  # fmt: skip
