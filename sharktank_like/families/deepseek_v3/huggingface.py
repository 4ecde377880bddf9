"""DeepSeek V3 and GLM-4.7-Flash as Hugging Face checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ...fields import Fields
from ...layers.rope import yarn_magnitude
from ...model.config import ModelConfig
from ...tensor_names import LATENT_BIASES
from .. import llama, sparse
from ..family import Family
from ..settings import refuse_features
from ..tensor_names import Tensors, renamed
from .blocks import DeepseekV3
from .gguf import STYLE

D = TypeVar("D", bound=DeepseekV3)
#: Maps each of our fields to its key in config.json, and to transformers' defaults for DeepSeek and for GLM.
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "latent_dim": ("kv_lora_rank", 512, 512),
    "query_latent_dim": ("q_lora_rank", 1536, 768),
    "key_dim": ("qk_nope_head_dim", 128, 192),
    "value_dim": ("v_head_dim", 128, 256),
    "interleaved": ("rope_interleave", True, True),
    "experts": ("n_routed_experts", 256, 64),
    "chosen_experts": ("num_experts_per_tok", 8, 4),
    "expert_size": ("moe_intermediate_size", 2048, 1536),
    "shared_experts": ("n_shared_experts", 1, 1),
    "expert_groups": ("n_group", 8, 1),
    "chosen_groups": ("topk_group", 4, 1),
    "normalized": ("norm_topk_prob", True, True),
    "expert_scale": ("routed_scaling_factor", 2.5, 1.8),
}
#: transformers ignores these keys and computes as if they had these values.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def read_shape(
    fields: Fields,
    cls: type[D],
    architecture: str,
    column: int,
    defaults: Mapping[str, Any],
    more: Mapping[str, Any],
) -> D:
    """`column` chooses among the defaults in `_SETTINGS`, and `more` has the fields that `cls` adds."""
    refuse_features(fields)
    for key, value in _FIXED.items():
        if fields.get(key, type(value), value) != value:
            raise fields.error(key, f"must be {value!r}")
    rotated = {"head_dim": fields.get("qk_rope_head_dim", int, 64), "num_key_value_heads": 1}
    config = llama.read_shape(fields.with_values(rotated), cls, architecture, defaults)
    own = {name: fields.get(key, type(both[0]), both[column]) for name, (key, *both) in _SETTINGS.items()}
    if "q_lora_rank" in fields.nulls:
        own["query_latent_dim"] = 0
    if config.rope.scaling != "default":
        table = fields.table("rope_parameters" if "rope_parameters" in fields else "rope_scaling")
        own["sharpness"] = yarn_magnitude(config.rope.factor, table.get("mscale_all_dim", float, 0.0)) ** 2
    config = replace(
        config, **own, **more, biases=LATENT_BIASES if fields.get("attention_bias", bool, False) else ()
    )
    config.check(fields.where)
    return config


def dense_layers(fields: Fields, leading: int) -> tuple[int, ...]:
    """Returns the layers that `mlp_layer_types` marks as dense, or else the `leading` ones."""
    layers = fields.get("num_hidden_layers", int)
    kinds = fields.get(
        "mlp_layer_types", tuple[str, ...], ["dense" if i < leading else "sparse" for i in range(layers)]
    )
    if len(kinds) != layers or set(kinds) - {"dense", "sparse"}:
        raise fields.error("mlp_layer_types", "must say dense or sparse for each layer")
    return tuple(i for i, kind in enumerate(kinds) if kind == "dense")


def read_config(fields: Fields) -> ModelConfig:
    defaults = {"rms_norm_eps": 1e-6, "max_position_embeddings": 4096}
    config = read_shape(fields, DeepseekV3, "deepseek_v3", 0, defaults, {})
    dense = min(fields.get("first_k_dense_replace", int, 3), config.layers)
    return replace(config, dense_layers=tuple(range(dense)))


def read_glm_config(fields: Fields) -> ModelConfig:
    defaults = {"rms_norm_eps": 1e-5, "max_position_embeddings": 202752}
    config = read_shape(fields, DeepseekV3, "glm4_moe_lite", 1, defaults, {})
    return replace(config, dense_layers=dense_layers(fields, 1))


def separate(config: DeepseekV3, tensors: Tensors) -> Tensors:
    """Leaves out the layer after the last: it is the multi-token prediction head, which `mtp` describes."""
    if (prefix := f"model.layers.{config.layers}.") + "enorm.weight" in tensors:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    tensors = renamed(tensors, {".e_score_correction_bias": ".e_score_correction.bias"})
    return sparse.by_expert(config, tensors)


def mtp(config: DeepseekV3) -> tuple[ModelConfig, dict[str, str]]:
    names = {"enorm.": "model.enorm.", "hnorm.": "model.hnorm.", "shared_head.norm.": "model.norm."}
    names |= {"shared_head.head.": "copy.head.", "embed_tokens.": "copy.embedding.", "": "model.layers.0."}
    spellings = {f"model.layers.{config.layers}.{theirs}": ours for theirs, ours in names.items()}
    return replace(config, layers=1, dense_layers=()), spellings


_OWN = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "exp_probs_b": "mlp.gate.e_score_correction",
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
}
MODULES = llama.MODULES | sparse.modules("mlp", "gate")
MODULES |= {f"blk.{{}}.{ours}": f"model.layers.{{}}.{theirs}" for ours, theirs in _OWN.items()}
FAMILY = Family(
    "DeepseekV3ForCausalLM", DeepseekV3, read_config, MODULES, llama.adapt, STYLE,
    makers_code="modeling_deepseek.DeepseekV3ForCausalLM", separate=separate, mtp=mtp,
)  # fmt: skip
GLM = replace(FAMILY, model_class="Glm4MoeLiteForCausalLM", read_config=read_glm_config, makers_code=None)
