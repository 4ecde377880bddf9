"""DeepSeek V3 and GLM-4.7-Flash: latent attention, and experts chosen in groups beside a shared one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..fields import Fields
from ..layers import Block, GatedMlp, LatentAttention, Residual, RmsNorm
from ..layers.latent_attention import BIASED
from ..layers.network import Branch
from ..layers.rope import yarn_magnitude
from ..model.config import ModelConfig
from ..ops import Routing
from . import deepseek_v3_gguf, llama, sparse
from .base import Family, Tensors, refuse_features

#: By our field: its key in config.json, and transformers' defaults for DeepSeek and for GLM.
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
#: The makers' configs name these, and transformers takes them for granted.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
#: transformers gives it to the latents' norms, whatever `rms_norm_eps` is.
_LATENT_EPS = 1e-6


@dataclass(frozen=True)
class DeepseekV3(sparse.Sparse):
    """`head_dim` is the rotated part of a key, which all heads share."""

    latent_dim: int = 0
    #: 0 makes the queries with one matrix.
    query_latent_dim: int = 0
    key_dim: int = 0
    value_dim: int = 0
    interleaved: bool = True
    #: Multiplies the usual scale of the scores.
    sharpness: float = 1.0
    dense_layers: tuple[int, ...] = ()
    shared_experts: int = 1
    expert_groups: int = 1
    chosen_groups: int = 1
    normalized: bool = True
    expert_scale: float = 1.0

    def block(self, layer: int) -> Block:
        def norm(name: str, size: int) -> RmsNorm:
            return RmsNorm(f"blk.{layer}.{name}", size, _LATENT_EPS)

        attention = LatentAttention(
            layer, self.hidden_size, self.heads, self.key_dim, self.value_dim,
            norm("attn_q_a_norm", self.query_latent_dim) if self.query_latent_dim else None,
            norm("attn_kv_a_norm", self.latent_dim), self.rope.table(), self.interleaved,
            self.sharpness * (self.key_dim + self.head_dim) ** -0.5, self.biases,
        )  # fmt: skip
        return (
            Residual(self.norm(f"blk.{layer}.attn_norm"), attention),
            Residual(self.norm(f"blk.{layer}.ffn_norm"), self.mlp(layer)),
        )

    def mlp(self, layer: int) -> Branch:
        if layer in self.dense_layers:
            return llama.Llama.mlp(self, layer)
        choice = self.normalized, self.expert_groups, self.chosen_groups, self.expert_scale
        inner = self.shared_experts * self.expert_size
        return replace(
            self.mixture(layer),
            routing=Routing(self.experts, self.chosen_experts, "sigmoid", *choice),
            has_preference=True,
            shared=GatedMlp(layer, self.hidden_size, inner, self.activation, suffix="_shexp")
            if inner
            else None,
        )

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        limits = {"latent_dim": (1, 1024), "query_latent_dim": (0, 2**16), "shared_experts": (0, 64)}
        for name, (least, most) in (limits | dict.fromkeys(("key_dim", "value_dim"), (1, 512))).items():
            if not least <= getattr(self, name) <= most:
                yield f"{_SETTINGS[name][0]} is {getattr(self, name)}, and must be from {least} to {most}"
        groups, chosen = self.expert_groups, self.chosen_groups
        if not 1 <= chosen <= groups or self.experts % groups or self.experts < 2 * groups:
            yield f"{self.experts} experts cannot form {groups} groups of which {chosen} are chosen"
        elif self.chosen_experts > self.experts // groups * chosen:
            yield f"{chosen} groups do not have {self.chosen_experts} experts to choose"
        if self.sharpness <= 0 or self.rope.dim != self.head_dim or self.windowed_layers:
            yield "latent attention needs a positive scale, RoPE on all of head_dim, and no window"


def _read_shape(fields: Fields, architecture: str, column: int, defaults: Mapping[str, Any]) -> DeepseekV3:
    refuse_features(fields)
    for key, value in _FIXED.items():
        if fields.get(key, type(value), value) != value:
            raise fields.error(key, f"must be {value!r}")
    rotated = {"head_dim": fields.get("qk_rope_head_dim", int, 64), "num_key_value_heads": 1}
    config = llama.read_shape(fields.with_values(rotated), DeepseekV3, architecture, defaults)
    own = {name: fields.get(key, type(both[0]), both[column]) for name, (key, *both) in _SETTINGS.items()}
    if "q_lora_rank" in fields.nulls:
        own["query_latent_dim"] = 0
    if config.rope.scaling != "default":
        table = fields.table("rope_parameters" if "rope_parameters" in fields else "rope_scaling")
        own["sharpness"] = yarn_magnitude(config.rope.factor, table.get("mscale_all_dim", float, 0.0)) ** 2
    config = replace(config, **own, biases=BIASED if fields.get("attention_bias", bool, False) else ())
    config.check(fields.where)
    return config


def read_config(fields: Fields) -> ModelConfig:
    config = _read_shape(fields, "deepseek_v3", 0, {"rms_norm_eps": 1e-6, "max_position_embeddings": 4096})
    dense = min(fields.get("first_k_dense_replace", int, 3), config.layers)
    return replace(config, dense_layers=tuple(range(dense)))


def read_glm_config(fields: Fields) -> ModelConfig:
    config = _read_shape(
        fields, "glm4_moe_lite", 1, {"rms_norm_eps": 1e-5, "max_position_embeddings": 202752}
    )
    kinds = fields.get("mlp_layer_types", tuple[str, ...], ("dense", *["sparse"] * (config.layers - 1)))
    if len(kinds) != config.layers or set(kinds) - {"dense", "sparse"}:
        raise fields.error("mlp_layer_types", "must say dense or sparse for each layer")
    return replace(config, dense_layers=tuple(i for i, kind in enumerate(kinds) if kind == "dense"))


def separate(config: DeepseekV3, tensors: Tensors) -> Tensors:
    """The layer after the last is a head for further tokens, which is read apart."""
    if (prefix := f"model.layers.{config.layers}.") + "enorm.weight" in tensors:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    tensors = sparse.renamed(tensors, {".e_score_correction_bias": ".e_score_correction.bias"})
    return sparse.by_expert(config, tensors)


def _mtp(config: DeepseekV3) -> tuple[ModelConfig, dict[str, str]]:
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
    "DeepseekV3ForCausalLM", DeepseekV3, read_config, MODULES, llama.adapt, deepseek_v3_gguf.STYLE,
    makers_code="modeling_deepseek.DeepseekV3ForCausalLM", separate=separate, mtp=_mtp,
)  # fmt: skip
GLM = replace(FAMILY, model_class="Glm4MoeLiteForCausalLM", read_config=read_glm_config, makers_code=None)
