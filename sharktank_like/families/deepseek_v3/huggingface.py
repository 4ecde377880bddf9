"""DeepSeek V3 and GLM-4.7-Flash as Hugging Face checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ...fields import Fields
from ...layers.rope import yarn_magnitude
from ...model.config import ModelConfig
from ...tensor_names import LATENT_BIASES
from .. import llama, sigmoid_routed
from ..family import Family
from ..folder_style import by_layer
from ..rope_tables import rope_keys, rope_table
from ..settings import refuse_features
from ..tensor_names import in_blocks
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
}
_ROUTINGS = (
    {"experts": 256, "chosen_experts": 8, "expert_size": 2048, "expert_scale": 2.5}
    | {"expert_groups": 8, "chosen_groups": 4},
    {"experts": 64, "chosen_experts": 4, "expert_size": 1536, "expert_scale": 1.8},
)


def read_shape(
    fields: Fields,
    cls: type[D],
    architecture: str,
    column: int,
    defaults: Mapping[str, Any],
    more: Mapping[str, Any],
) -> D:
    """`column` chooses among the defaults above, and `more` has the fields that `cls` adds."""
    refuse_features(fields)
    rotated = {"head_dim": fields.get("qk_rope_head_dim", int, 64), "num_key_value_heads": 1}
    config = llama.read_shape(fields.with_values(rotated), cls, architecture, defaults)
    config = sigmoid_routed.with_routing(config, fields, _ROUTINGS[column])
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
    return sigmoid_routed.with_first_dense(config, fields.get("first_k_dense_replace", int, 3))


def read_glm_config(fields: Fields) -> ModelConfig:
    defaults = {"rms_norm_eps": 1e-5, "max_position_embeddings": 202752}
    config = read_shape(fields, DeepseekV3, "glm4_moe_lite", 1, defaults, {})
    return replace(config, dense_layers=dense_layers(fields, 1))


def folder_settings(config: DeepseekV3) -> dict[str, Any]:
    table = rope_table(config.rope, config.head_dim)
    if config.sharpness != 1:
        size, unit = config.sharpness**0.5, yarn_magnitude(config.rope.factor) - 1
        table.pop("attention_factor", None)
        table["mscale"] = round((size * config.rope.magnitude - 1) / unit, 6)
        table["mscale_all_dim"] = round((size - 1) / unit, 6)
    return (
        sigmoid_routed.folder_settings(config)
        | rope_keys(table)
        | {
            "qk_rope_head_dim": config.head_dim,
            "num_key_value_heads": config.heads,
            "q_lora_rank": config.query_latent_dim or None,
            "mlp_layer_types": by_layer(config, config.dense_layers, "dense", "sparse"),
        }
    )


_OWN = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
}
MODULES = llama.MODULES | sigmoid_routed.modules("mlp") | in_blocks(_OWN)
FOLDER = replace(
    sigmoid_routed.FOLDER,
    keys=sigmoid_routed.KEYS | {name: key for name, (key, *_) in _SETTINGS.items()},
    settings=folder_settings,
)
FAMILY = Family(
    "DeepseekV3ForCausalLM", DeepseekV3, read_config, MODULES, llama.adapt, STYLE,
    makers_code="modeling_deepseek.DeepseekV3ForCausalLM",
    separate=sigmoid_routed.separate, mtp=sigmoid_routed.mtp, folder=FOLDER,
)  # fmt: skip
GLM = replace(FAMILY, model_class="Glm4MoeLiteForCausalLM", read_config=read_glm_config, makers_code=None)
