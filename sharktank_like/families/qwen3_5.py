"""Qwen3.5: gated delta nets in most layers and gated attention in the rest, dense or with experts."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from ..fields import Fields
from ..layers import Attention, Block, DeltaNet, Experts, GatedMlp, Residual
from ..model.checkpoint import LazyTensor
from ..model.config import ModelConfig
from ..tensors import WIDE, TensorType
from . import llama, qwen3, qwen3_5_gguf, sparse, wrappers
from .base import Family, Tensors, refuse_features
from .rope_settings import read_rope

_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "head_dim": 256}
#: By our field: its key in config.json, and transformers' default.
_SIZES = {
    "key_heads": ("linear_num_key_heads", 16),
    "value_heads": ("linear_num_value_heads", 32),
    "key_dim": ("linear_key_head_dim", 128),
    "value_dim": ("linear_value_head_dim", 128),
    "taps": ("linear_conv_kernel_dim", 4),
}


@dataclass(frozen=True)
class Qwen35(qwen3.Qwen3):
    #: The layers that have a delta net, and its sizes.
    recurrent_layers: tuple[int, ...] = ()
    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    taps: int = 0
    #: Whether the value heads are in GGUF's order.
    tiled: bool = False

    def block(self, layer: int) -> Block:
        mixer = self.delta_net(layer) if layer in self.recurrent_layers else self.attention(layer)
        return (
            Residual(self.norm(f"blk.{layer}.attn_norm"), mixer),
            Residual(self.norm(f"blk.{layer}.post_attention_norm"), self.mlp(layer)),
        )

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), gated=True)

    def delta_net(self, layer: int) -> DeltaNet:
        sizes = self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.taps
        return DeltaNet(
            layer, self.hidden_size, *sizes, self.norm(f"blk.{layer}.ssm_norm", self.value_dim), self.tiled
        )

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for name, (key, _) in _SIZES.items():
            if not 1 <= getattr(self, name) <= 256:
                yield f"{key} is {getattr(self, name)}, and must be from 1 to 256"
        if self.value_heads % self.key_heads:
            yield f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly"
        if not set(self.recurrent_layers) < set(range(self.layers)):
            yield "the delta nets must be in layers of the model, and leave one to attention"
        if self.activation != "silu":
            yield "the activation must be silu"


@dataclass(frozen=True)
class Qwen35Moe(sparse.Sparse, Qwen35):
    def mixture(self, layer: int) -> Experts:
        shared = GatedMlp(layer, self.hidden_size, self.intermediate_size, self.activation, suffix="_shexp")
        return replace(super().mixture(layer), shared=shared, gates_shared=True)


Q = TypeVar("Q", bound=Qwen35)


def _read_shape(fields: Fields, cls: type[Q], architecture: str, kv_heads: int) -> Q:
    refuse_features(
        fields, supported=("layer_types", "partial_rotary_factor", *sparse.KEYS * (cls is Qwen35Moe))
    )
    if not fields.get("attn_output_gate", bool, True):
        raise fields.error("attn_output_gate", "is false, which is not supported")
    # Text has the same position on each of the axes that these share out.
    tables = {key: fields.table(key).values for key in ("rope_parameters", "rope_scaling") if key in fields}
    plain = {
        key: {k: v for k, v in table.items() if not k.startswith("mrope_")} for key, table in tables.items()
    }
    defaults = _DEFAULTS | {"num_key_value_heads": kv_heads, "partial_rotary_factor": 0.25}
    config = llama.read_shape(
        fields.with_values(plain), cls, architecture, defaults, functools.partial(read_rope, partial=True)
    )
    config = replace(config, **{name: fields.get(key, int, size) for name, (key, size) in _SIZES.items()})
    interval = max(fields.get("full_attention_interval", int, 4), 1)
    usual = [
        "linear_attention" if (i + 1) % interval else "full_attention"
        for i in range(min(config.layers, 2**11))
    ]
    kinds = fields.get("layer_types", tuple[str, ...], usual)
    if len(kinds) != config.layers or set(kinds) - {"full_attention", "linear_attention"}:
        raise fields.error("layer_types", "must say full_attention or linear_attention for each layer")
    recurrent = tuple(i for i, kind in enumerate(kinds) if kind == "linear_attention")
    return replace(config, recurrent_layers=recurrent, biases=llama.attention_biases(fields))


def read_config(fields: Fields) -> ModelConfig:
    return _read_shape(fields, Qwen35, "qwen3_5_text", 4)


def read_sparse_config(fields: Fields) -> ModelConfig:
    """`intermediate_size` is that of the shared expert."""
    shared = {"intermediate_size": fields.get("shared_expert_intermediate_size", int, 512)}
    config = sparse.with_experts(
        _read_shape(fields.with_values(shared), Qwen35Moe, "qwen3_5_moe_text", 2), fields, 256, 8
    )
    return replace(config, expert_size=fields.get("moe_intermediate_size", int, 512))


def separate(config: Qwen35, tensors: Tensors) -> Tensors:
    """The head for further tokens is read apart."""
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    tensors = wrappers.language_model(tensors, ("visual",))
    return sparse.by_expert(config, tensors) if isinstance(config, Qwen35Moe) else tensors


def adapt(config: Qwen35, tensors: Tensors) -> Tensors:
    """Norms outside the delta net multiply by one plus their weight. The decay is saved as a logarithm."""

    def adapted(name: str, tensor: LazyTensor) -> LazyTensor:
        shape, dtype = tensor.type.shape, tensor.type.dtype
        if name.endswith("conv1d.weight") and shape[1:] == (1, config.taps):
            return LazyTensor(TensorType((shape[0] * config.taps,), dtype), lambda: tensor.load().flatten())
        if dtype in WIDE and name.endswith("A_log.weight"):
            return tensor.map(lambda values: -values.float().exp(), "f32")
        if dtype in WIDE and name.endswith("norm.weight") and ".linear_attn." not in name:
            return tensor.map(lambda weight: weight.float() + 1, "f32")
        return tensor

    tensors = sparse.renamed(tensors, {".A_log": ".A_log.weight", ".dt_bias": ".dt.bias"})
    return {name: adapted(name, tensor) for name, tensor in tensors.items()}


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
MODULES |= {f"blk.{{}}.{ours}": f"model.layers.{{}}.{theirs}" for ours, theirs in _OWN.items()}
FAMILY = Family(
    "Qwen3_5ForCausalLM", Qwen35, read_config, MODULES, adapt, qwen3_5_gguf.DENSE, separate=separate, mtp=_mtp
)
SPARSE = Family(
    "Qwen3_5MoeForCausalLM",
    Qwen35Moe,
    read_sparse_config,
    MODULES,
    adapt,
    qwen3_5_gguf.SPARSE,
    separate=separate,
    mtp=_mtp,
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
