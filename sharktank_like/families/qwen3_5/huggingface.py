"""Qwen3.5, dense or with experts, as a Hugging Face checkpoint."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, TypeVar

from ...fields import Fields
from ...model.config import ModelConfig
from ...tensors import UNQUANTIZED, LazyTensor
from .. import llama, qwen3, recurrent, sparse, wrappers
from ..family import Family
from ..folder_style import FolderStyle, by_layer
from ..rope_settings import read_rope, without_axes
from ..settings import refuse_features
from ..tensor_names import Tensors, in_blocks, with_one_taken_off
from .blocks import DELTA_NET_SIZES, Qwen35, Qwen35Moe
from .gguf import DENSE_STYLE, SPARSE_STYLE, untiled

_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "head_dim": 256}


Q = TypeVar("Q", bound=Qwen35)


def _read_shape(fields: Fields, cls: type[Q], architecture: str, kv_heads: int) -> Q:
    expert_keys = sparse.KEYS if cls is Qwen35Moe else ()
    refuse_features(fields, supported=("layer_types", "partial_rotary_factor", *expert_keys))
    if not fields.get("attn_output_gate", bool, True):
        raise fields.error("attn_output_gate", "is false, which is not supported")
    defaults = _DEFAULTS | {"num_key_value_heads": kv_heads, "partial_rotary_factor": 0.25}
    config = llama.read_shape(
        without_axes(fields), cls, architecture, defaults, functools.partial(read_rope, partial=True)
    )
    config = replace(
        config, **{name: fields.get(key, int, size) for name, (key, size) in DELTA_NET_SIZES.items()}
    )
    interval = max(fields.get("full_attention_interval", int, 4), 1)
    usual = (i for i in range(min(config.layers, 2**11)) if (i + 1) % interval)
    layers = recurrent.read_layers(fields, config.layers, ("linear_attention",), usual)
    return replace(config, recurrent_layers=layers, biases=llama.attention_biases(fields))


def read_config(fields: Fields) -> ModelConfig:
    return _read_shape(fields, Qwen35, "qwen3_5_text", 4)


def read_sparse_config(fields: Fields) -> ModelConfig:
    """The config keeps the size of the shared expert in `intermediate_size`."""
    shared = {"intermediate_size": fields.get("shared_expert_intermediate_size", int, 512)}
    config = sparse.with_experts(
        _read_shape(fields.with_values(shared), Qwen35Moe, "qwen3_5_moe_text", 2), fields, 256, 8
    )
    return replace(config, expert_size=fields.get("moe_intermediate_size", int, 512))


def separate(config: Qwen35, tensors: Tensors) -> Tensors:
    """Leaves out the multi-token prediction head, which `_mtp` describes."""
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    tensors = wrappers.language_model(tensors, ("visual",))
    return sparse.by_expert(config, tensors) if isinstance(config, Qwen35Moe) else tensors


def adapt(config: Qwen35, tensors: Tensors) -> Tensors:
    """Norms outside the delta net multiply by one plus their weight."""

    def adapted(name: str, tensor: LazyTensor) -> LazyTensor:
        if tensor.type.dtype in UNQUANTIZED and name.endswith("norm.weight") and ".linear_attn." not in name:
            return tensor.map(lambda weight: weight.float() + 1, "f32")
        return tensor

    return {name: adapted(name, tensor) for name, tensor in recurrent.adapt(config, tensors).items()}


def _restore(config: Qwen35, tensors: Tensors) -> Tensors:
    return recurrent.restore(config, with_one_taken_off(tensors, lambda name: ".linear_attn." not in name))


def _settings(config: Qwen35) -> dict[str, Any]:
    kinds = by_layer(config, config.recurrent_layers, "linear_attention", "full_attention")
    return {"layer_types": kinds, "partial_rotary_factor": config.rope.dim / config.head_dim}


def _mtp(config: Qwen35) -> tuple[ModelConfig, dict[str, str]]:
    names = {
        "pre_fc_norm_embedding.": "enorm.",
        "pre_fc_norm_hidden.": "hnorm.",
        "fc.": "layers.0.eh_proj.",
        "": "",
    }
    spellings = {f"mtp.{theirs}": f"model.{ours}" for theirs, ours in names.items()}
    return replace(config, layers=1, recurrent_layers=()), spellings


_OWN = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
MODULES = qwen3.MODULES | sparse.modules("mlp", "gate")
MODULES |= in_blocks(_OWN)
_SIZES = {name: key for name, (key, _) in DELTA_NET_SIZES.items()}
_EXPERTS = {"experts": "num_experts", "expert_size": "moe_intermediate_size"}
# The two rates of a delta net have too few rows for vLLM's kernels.
_FOLDER = FolderStyle(_SIZES, _settings, _restore, unquantized=("ssm_alpha", "ssm_beta"), prepare=untiled)
_SPARSE_FOLDER = replace(
    _FOLDER,
    keys=_SIZES | sparse.FOLDER_KEYS | _EXPERTS | {"intermediate_size": "shared_expert_intermediate_size"},
)
FAMILY = Family(
    "Qwen3_5ForCausalLM",
    Qwen35,
    read_config,
    MODULES,
    adapt,
    DENSE_STYLE,
    separate=separate,
    mtp=_mtp,
    folder=_FOLDER,
)
SPARSE = Family(
    "Qwen3_5MoeForCausalLM",
    Qwen35Moe,
    read_sparse_config,
    MODULES,
    adapt,
    SPARSE_STYLE,
    separate=separate,
    mtp=_mtp,
    folder=_SPARSE_FOLDER,
)


def multimodal(text: Family) -> Family:
    def read(fields: Fields) -> ModelConfig:
        return wrappers.tied_as_wrapper(text.read_config(fields.table("text_config")), fields, False)

    return replace(
        text,
        model_class=text.model_class.replace("CausalLM", "ConditionalGeneration"),
        read_config=read,
        gguf=None,
    )
