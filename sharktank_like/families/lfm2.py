"""LFM2, dense or with experts: gated short convolutions in most layers, and Qwen3's attention in the rest."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..fields import Fields
from ..layers import Block, Experts, Residual, ShortConv
from ..model.config import ModelConfig
from . import llama, qwen3, recurrent, sigmoid_routed, sparse
from .family import Family
from .folder_style import FolderStyle, by_layer
from .gguf_style import GgufStyle
from .settings import refuse_features
from .tensor_names import Tensors, in_blocks, renamed

L = TypeVar("L", bound="Lfm2")
_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 1e6, "num_key_value_heads": 8}
_EXPERTS = {"chosen_experts": 4, "expert_size": 1792, "shared_experts": 0}
_PROJECTIONS = ("w1", "w3", "w2")


@dataclass(frozen=True)
class Lfm2(recurrent.Hybrid, qwen3.Qwen3):
    conv_bias: bool = False

    def block(self, layer: int) -> Block:
        attention, mlp = super().block(layer)
        conv = ShortConv(layer, self.hidden_size, self.taps, self.conv_bias)
        return Residual(
            self.norm(f"blk.{layer}.attn_norm"), conv
        ) if layer in self.recurrent_layers else attention, mlp


@dataclass(frozen=True)
class Lfm2Moe(sigmoid_routed.SigmoidRouted, Lfm2):
    shared_experts: int = 0
    has_preference: bool = True

    def mixture(self, layer: int) -> Experts:
        return replace(super().mixture(layer), has_preference=self.has_preference)


def _read_shape(fields: Fields, cls: type[L], architecture: str, inner: int) -> L:
    refuse_features(fields, supported=("layer_types", *sparse.KEYS * (cls is Lfm2Moe)))
    tied = fields.get("tie_embedding", bool, fields.get("tie_word_embeddings", bool, True))
    spelled = {"rms_norm_eps": fields.get("norm_eps", float, 1e-5), "tie_word_embeddings": tied}
    config = llama.read_shape(
        fields.with_values(spelled | {"intermediate_size": inner}), cls, architecture, _DEFAULTS
    )
    every = range(config.layers)[:2048]
    attending = fields.get("full_attn_idxs", tuple[int, ...], every)
    return replace(
        config,
        recurrent_layers=recurrent.read_layers(
            fields, config.layers, ("conv",), (i for i in every if i not in attending)
        ),
        taps=fields.get("conv_L_cache", int, 3),
        conv_bias=fields.get("conv_bias", bool, False),
    )


def read_config(fields: Fields) -> ModelConfig:
    inner = fields.get("block_ff_dim", int, fields.get("intermediate_size", int, 12288))
    if fields.get("block_auto_adjust_ff_dim", bool, True):
        inner, multiple = 2 * inner // 3, max(fields.get("block_multiple_of", int, 256), 1)
        if "block_ffn_dim_multiplier" not in fields.nulls:
            scaled = min(fields.get("block_ffn_dim_multiplier", float, 1.0) * inner, 2.0**40)
            inner = -(-int(max(scaled, 0)) // multiple) * multiple
    return _read_shape(fields, Lfm2, "lfm2", inner)


def read_sparse_config(fields: Fields) -> ModelConfig:
    config = _read_shape(fields, Lfm2Moe, "lfm2_moe", fields.get("intermediate_size", int, 7168))
    config = sparse.with_experts(sigmoid_routed.with_routing(config, fields, _EXPERTS), fields, 32, 4)
    config = sigmoid_routed.with_first_dense(config, fields.get("num_dense_layers", int, 2))
    return replace(config, has_preference=fields.get("use_expert_bias", bool, True))


def separate(config: Lfm2Moe, tensors: Tensors) -> Tensors:
    return sparse.by_expert(config, renamed(tensors, {".expert_bias": ".expert.bias"}), _PROJECTIONS)


def _settings(config: Lfm2) -> dict[str, Any]:
    kinds = by_layer(config, config.recurrent_layers, "conv", "full_attention")
    dense = {"num_dense_layers": len(config.dense_layers)} if isinstance(config, Lfm2Moe) else {}
    return {"layer_types": kinds, "block_auto_adjust_ff_dim": False, **dense}


def _read_gguf(config: L, fields: Fields, tensors: dict[str, Any]) -> L:
    config = replace(
        config, recurrent_layers=recurrent.gguf_layers_without(recurrent.KV_HEADS, config, fields)
    )
    if isinstance(config, Lfm2Moe):
        return sigmoid_routed.read_gguf(config, fields, tensors, normalized=True)
    return config


def _write_gguf(config: Lfm2, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    routing = sigmoid_routed.write_gguf(config, tensors)[0] if isinstance(config, Lfm2Moe) else {}
    return routing | recurrent.gguf_kv_heads(config), tensors


_OWN = {
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    "exp_probs_b": "feed_forward.expert",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
    **{
        f"ffn_{ours}": f"feed_forward.{name}"
        for ours, name in zip(("gate", "up", "down"), _PROJECTIONS, strict=True)
    },
}
MODULES = llama.MODULES | sparse.modules("feed_forward", "gate", _PROJECTIONS) | in_blocks(_OWN)
MODULES["output_norm"] = "model.embedding_norm"
_DENSE = GgufStyle(
    "lfm2",
    dtype="bf16",
    settings={"shortconv.l_cache": "taps"},
    by_layer=(recurrent.KV_HEADS,),
    names={"output_norm.weight": "token_embd_norm.weight"},
    read=_read_gguf,
    write=_write_gguf,
    handled=("recurrent_layers",),
)
_SPARSE = replace(
    _DENSE,
    architecture="lfm2moe",
    settings={**_DENSE.settings, **sigmoid_routed.GGUF_SIZES},
    handled=("recurrent_layers", "dense_layers"),
    lacks=sigmoid_routed.gguf_lacks,
)
_KEYS = {"norm_eps": "norm_eps", "taps": "conv_L_cache", "conv_bias": "conv_bias"}
_FOLDER = FolderStyle(_KEYS, _settings, recurrent.restore, {".expert.bias": ".expert_bias"})
_SPARSE_FOLDER = replace(
    _FOLDER,
    keys=_KEYS | sigmoid_routed.KEYS | {"experts": "num_experts", "has_preference": "use_expert_bias"},
)
FAMILY = Family("Lfm2ForCausalLM", Lfm2, read_config, MODULES, recurrent.adapt, _DENSE, folder=_FOLDER)
SPARSE = Family(
    "Lfm2MoeForCausalLM",
    Lfm2Moe,
    read_sparse_config,
    MODULES,
    recurrent.adapt,
    _SPARSE,
    separate=separate,
    folder=_SPARSE_FOLDER,
)
