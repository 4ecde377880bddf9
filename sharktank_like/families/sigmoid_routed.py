"""Experts as DeepSeek V3 chooses them, which many families have copied: by a sigmoid, with a preference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..fields import Fields
from ..layers import Experts, GatedMlp
from ..layers.network import Branch
from ..model.config import ModelConfig
from ..ops import Routing
from . import llama, sparse
from .folder_style import FolderStyle
from .settings import require
from .tensor_names import Tensors, in_blocks, renamed

R = TypeVar("R", bound="SigmoidRouted")
#: Maps each of our fields to its key in config.json.
KEYS = {
    "experts": "n_routed_experts",
    "chosen_experts": "num_experts_per_tok",
    "expert_size": "moe_intermediate_size",
    "shared_experts": "n_shared_experts",
    "expert_groups": "n_group",
    "chosen_groups": "topk_group",
    "normalized": "norm_topk_prob",
    "expert_scale": "routed_scaling_factor",
}
#: transformers ignores these keys and computes as if they had these values.
FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
#: A GGUF file may leave these keys out.
GGUF_OPTIONAL = {
    "expert_group_count": "expert_groups",
    "expert_group_used_count": "chosen_groups",
    "expert_weights_scale": "expert_scale",
}
GGUF_SIZES = sparse.GGUF_KEYS | {"expert_feed_forward_length": "expert_size"}
GGUF_KEYS = GGUF_SIZES | {"expert_shared_count": "shared_experts"} | GGUF_OPTIONAL
_GATING, _SIGMOID = "expert_gating_func", 2


@dataclass(frozen=True)
class SigmoidRouted(sparse.Sparse):
    dense_layers: tuple[int, ...] = ()
    shared_experts: int = 1
    expert_groups: int = 1
    chosen_groups: int = 1
    normalized: bool = True
    expert_scale: float = 1.0

    def mlp(self, layer: int) -> Branch:
        return llama.Llama.mlp(self, layer) if layer in self.dense_layers else self.mixture(layer)

    def mixture(self, layer: int) -> Experts:
        choice = self.normalized, self.expert_groups, self.chosen_groups, self.expert_scale
        routing = Routing(self.experts, self.chosen_experts, "sigmoid", *choice)
        shared = self.shared_expert(layer, self.shared_experts * self.expert_size)
        return replace(super().mixture(layer), routing=routing, has_preference=True, shared=shared)

    def shared_expert(self, layer: int, size: int) -> GatedMlp | None:
        return GatedMlp(layer, self.hidden_size, size, self.activation, suffix="_shexp") if size else None

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not 0 <= self.shared_experts <= 64:
            yield f"n_shared_experts is {self.shared_experts}, and must be from 0 to 64"
        groups, chosen = self.expert_groups, self.chosen_groups
        if not 1 <= chosen <= groups or self.experts % groups or 0 < self.experts < 2 * groups:
            yield f"{self.experts} experts cannot form {groups} groups of which {chosen} are chosen"
        elif self.chosen_experts > self.experts // groups * chosen:
            yield f"{chosen} groups do not have {self.chosen_experts} experts to choose"


def with_routing(config: R, fields: Fields, defaults: Mapping[str, Any]) -> R:
    """`defaults` are transformers' own, by our fields' names, where they differ from the fields' defaults."""
    require(fields, FIXED)
    values = {name: defaults.get(name, getattr(config, name)) for name in KEYS}
    return replace(
        config, **{name: fields.get(KEYS[name], type(value), value) for name, value in values.items()}
    )


def with_first_dense(config: R, count: int) -> R:
    return replace(config, dense_layers=tuple(range(min(count, config.layers, 2**11))))


def with_preference_as_bias(tensors: Tensors) -> Tensors:
    return renamed(tensors, {".e_score_correction_bias": ".e_score_correction.bias"})


def separate(config: SigmoidRouted, tensors: Tensors) -> Tensors:
    """Leaves out the layer after the last: it is the multi-token prediction head, which `mtp` describes."""
    if (prefix := f"model.layers.{config.layers}.") + "enorm.weight" in tensors:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    return sparse.by_expert(config, with_preference_as_bias(tensors))


def mtp(config: SigmoidRouted) -> tuple[ModelConfig, dict[str, str]]:
    names = {"enorm.": "model.enorm.", "hnorm.": "model.hnorm.", "shared_head.norm.": "model.norm."}
    names |= {"shared_head.head.": "copy.head.", "embed_tokens.": "copy.embedding.", "": "model.layers.0."}
    spellings = {f"model.layers.{config.layers}.{theirs}": ours for theirs, ours in names.items()}
    return replace(config, layers=1, dense_layers=()), spellings


def modules(block: str) -> dict[str, str]:
    names = {f"ffn_{part}_shexp": f"shared_experts.{part}_proj" for part in ("gate", "up", "down")}
    names["exp_probs_b"] = "gate.e_score_correction"
    return sparse.modules(block, "gate") | in_blocks(
        {ours: f"{block}.{name}" for ours, name in names.items()}
    )


def read_gguf(config: R, fields: Fields, tensors: dict[str, Any], normalized: bool = False) -> R:
    """`normalized` is what llama.cpp assumes in this family."""
    # Some configs do not name their scoring. Only sigmoid routers have this bias.
    biased = any(name.endswith(".exp_probs_b.bias") for name in tensors)
    if fields.get(_GATING, int, _SIGMOID * biased) != _SIGMOID:
        raise fields.error(
            _GATING, f"must be {_SIGMOID}, for sigmoid. DeepSeek V2's softmax is not supported"
        )
    return replace(
        with_first_dense(config, fields.get("leading_dense_block_count", int, 0)),
        normalized=fields.get("expert_weights_norm", bool, normalized),
        expert_scale=config.expert_scale or 1.0,
    )


def write_gguf(config: SigmoidRouted, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    settings = {"leading_dense_block_count": len(config.dense_layers), _GATING: _SIGMOID}
    if config.chosen_groups == config.expert_groups:  # llama.cpp insists that some group is left out.
        settings |= {"expert_group_count": 1, "expert_group_used_count": 1}
    return settings | {"expert_weights_norm": config.normalized}, tensors


def gguf_lacks(config: SigmoidRouted) -> str | None:
    in_front = config.dense_layers == tuple(range(len(config.dense_layers)))
    return None if in_front else "a dense layer after a sparse one"


def folder_settings(config: SigmoidRouted) -> dict[str, Any]:
    return {"first_k_dense_replace": len(config.dense_layers)}


FOLDER = FolderStyle(
    KEYS, folder_settings, spellings={".e_score_correction.bias": ".e_score_correction_bias"}
)
