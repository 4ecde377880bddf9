"""gpt-oss: experts with a clamped gate, biases, attention sinks, and a window in every other layer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..fields import Fields
from ..layers import Attention, Block, Experts, Residual
from ..layers.experts import STACKS
from ..model.config import ModelConfig
from ..tensor_names import OUTPUT, QKV
from ..tensors import LazyTensor, TensorType
from . import llama, sparse
from .family import Family
from .folder_style import FolderStyle, window_types
from .gguf_style import GgufStyle
from .settings import read_window, refuse_features, with_window
from .tensor_names import Tensors, renamed

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rope_theta": 150000.0,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True)
class GptOss(sparse.Sparse):
    gate_limit: float = 7.0
    gate_slope: float = 1.702

    def block(self, layer: int) -> Block:
        return (
            Residual(self.norm(f"blk.{layer}.attn_norm"), self.attention(layer)),
            Residual(self.norm(f"blk.{layer}.post_attention_norm"), self.mixture(layer)),
        )

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), sinks=True)

    def mixture(self, layer: int) -> Experts:
        return replace(super().mixture(layer), limit=self.gate_limit, slope=self.gate_slope, biased=True)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if min(self.gate_limit, self.gate_slope) <= 0 or self.activation != "silu":
            yield "the gate must be silu, with a positive swiglu_limit and swiglu_alpha"


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("sliding_window", "layer_types", *sparse.KEYS))
    if "rope_parameters" not in fields and "rope_scaling" not in fields:
        fields = fields.with_defaults({"rope_parameters": _YARN})
    config = sparse.with_experts(llama.read_shape(fields, GptOss, "gpt_oss", _DEFAULTS), fields, 128, 4)
    return replace(
        with_window(config, fields, read_window(fields, 128), range(0, config.layers, 2)),
        gate_limit=fields.get("swiglu_limit", float, config.gate_limit),
        gate_slope=fields.get("swiglu_alpha", float, config.gate_slope),
        biases=llama.attention_biases(fields.with_defaults({"attention_bias": True})),
    )


def _transposed(name: str, tensor: LazyTensor) -> LazyTensor:
    """Unless they are in MXFP4, the experts' matrices are saved transposed."""
    if not re.search(r"\.experts\.(gate_up|down)_proj$", name) or len(shape := tensor.type.shape) != 3:
        return tensor
    return LazyTensor(TensorType((shape[0], shape[2], shape[1]), tensor.type.dtype), lambda: tensor.load().mT)


def separate(config: GptOss, tensors: Tensors) -> Tensors:
    tensors = renamed(tensors, {".sinks": ".sinks.weight"})
    return sparse.by_expert(
        config, {name: _transposed(name, t) for name, t in tensors.items()}, interleaved=True
    )


def _restore(config: GptOss, tensors: Tensors) -> Tensors:
    """MXFP4's codes are saved in blocks of 16 bytes."""
    return {
        name: tensor.reshaped(*tensor.type.shape[:2], tensor.type.shape[2] // 16, 16)
        if name.endswith("_blocks")
        else _transposed(name, tensor)
        for name, tensor in sparse.joined(config, tensors, interleaved=True).items()
    }


MODULES = llama.MODULES | sparse.modules("mlp", "router")
MODULES |= {
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.attn_sinks": "model.layers.{}.self_attn.sinks",
}
_GGUF = GgufStyle(
    "gpt-oss",
    biases=QKV + OUTPUT,
    window_period=2,
    window_rope=False,
    yarn_truncate=False,
    dtype="bf16",
    settings=sparse.GGUF_KEYS | {"expert_feed_forward_length": "expert_size"},
)
_FOLDER = FolderStyle(
    sparse.FOLDER_KEYS | {"gate_limit": "swiglu_limit", "gate_slope": "swiglu_alpha"},
    lambda config: {
        "intermediate_size": config.expert_size or config.intermediate_size,
        **window_types(config),
    },
    _restore,
    {".sinks.weight": ".sinks"},
    STACKS,
)
FAMILY = Family(
    "GptOssForCausalLM",
    GptOss,
    read_config,
    MODULES,
    llama.adapt,
    _GGUF,
    separate=separate,
    gate_and_up_alternate=True,
    folder=_FOLDER,
)
