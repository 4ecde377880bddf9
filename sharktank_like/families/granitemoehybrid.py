"""Granite 4.0: Granite with Mamba-2 in most layers or in none, and perhaps with experts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..fields import Fields
from ..layers import Block, Residual
from ..layers.network import Branch
from ..model.config import ModelConfig
from . import granite, granitemoe, mamba2, recurrent, sparse
from .family import Family
from .folder_style import by_layer
from .settings import narrowed
from .tensor_names import Tensors, in_blocks, split_fused


@dataclass(frozen=True)
class GraniteHybrid(mamba2.Mamba2Hybrid, granitemoe.GraniteMoe):
    """Without experts, what the checkpoint calls a shared expert is the MLP."""

    may_be_dense = True

    def block(self, layer: int) -> Block:
        attention, mlp = super().block(layer)
        if layer not in self.recurrent_layers:
            return attention, mlp
        mamba = replace(self.mamba(layer), output_multiplier=self.residual_multiplier)
        return Residual(self.norm(f"blk.{layer}.attn_norm"), mamba), mlp

    def mlp(self, layer: int) -> Branch:
        return self.mixture(layer) if self.experts else granite.Granite.mlp(self, layer)


def read_config(fields: Fields) -> ModelConfig:
    mamba2.refuse_step_limits(fields)
    config = granite.read_shape(fields, GraniteHybrid, "granitemoehybrid", ("layer_types", *sparse.KEYS))
    config, shared = (
        sparse.with_experts(config, fields, 8, 2),
        fields.get("shared_intermediate_size", int, 1024),
    )
    if config.experts:
        config = replace(config, shared_size=shared)
    else:
        config = replace(config, intermediate_size=shared, chosen_experts=0)
    if config.activation != "silu":
        raise fields.error("hidden_act", "must be silu")
    layers = recurrent.read_layers(
        fields, config.layers, ("mamba", "linear_attention"), range(config.layers)[:2048]
    )
    rotates = fields.get("position_embedding_type", str, "nope") == "rope"
    if rotates and not layers:
        # That is a Granite 3, and llama.cpp knows it only as one.
        plain = granitemoe.GraniteMoe if config.experts else granite.Granite
        return narrowed(config, plain, "granitemoe" if config.experts else "granite")
    heads = fields.get("mamba_n_heads", int, 128)
    return replace(
        config,
        recurrent_layers=layers,
        rotates=rotates,
        mamba_heads=heads,
        mamba_head_dim=fields.get("mamba_expand", int, 2) * config.hidden_size // max(heads, 1),
        mamba_groups=fields.get("mamba_n_groups", int, 1),
        state_size=fields.get("mamba_d_state", int, 256),
        taps=fields.get("mamba_d_conv", int, 4),
        conv_bias=fields.get("mamba_conv_bias", bool, True),
        mamba_bias=fields.get("mamba_proj_bias", bool, False),
    )


def separate(config: granite.Granite, tensors: Tensors) -> Tensors:
    return granitemoe.separate(config, tensors) if isinstance(config, granitemoe.GraniteMoe) else tensors


def adapt(config: granite.Granite, tensors: Tensors) -> Tensors:
    size = getattr(config, "shared_size", 0) or config.intermediate_size
    tensors = split_fused(tensors, {"input_linear": dict.fromkeys(("gate_proj", "up_proj"), size)})
    return recurrent.adapt(config, tensors) if isinstance(config, GraniteHybrid) else tensors


def _settings(config: GraniteHybrid) -> dict[str, Any]:
    return {
        "layer_types": by_layer(config, config.recurrent_layers, "mamba", "attention"),
        "shared_intermediate_size": config.shared_size if config.experts else config.intermediate_size,
        "position_embedding_type": "rope" if config.rotates else "nope",
        "mamba_expand": config.mamba_heads * config.mamba_head_dim // config.hidden_size,
    }


MODULES = granitemoe.MODULES | in_blocks({ours: f"mamba.{theirs}" for ours, theirs in mamba2.MODULES.items()})
MODULES |= {name: MODULES[name + "_shexp"] for name in MODULES if name + "_shexp" in MODULES}
_GGUF = replace(
    mamba2.GGUF,
    architecture="granitehybrid",
    biases=granite.GGUF.biases,
    settings={**mamba2.GGUF.settings, **granitemoe.GGUF.settings},
    optional=(*granitemoe.GGUF.optional, *sparse.GGUF_KEYS),
    complete=lambda config: config if config.experts else replace(config, shared_size=0, chosen_experts=0),
)
_KEYS = {"mamba_heads": "mamba_n_heads", "mamba_groups": "mamba_n_groups", "state_size": "mamba_d_state"}
_KEYS |= {"taps": "mamba_d_conv", "conv_bias": "mamba_conv_bias", "mamba_bias": "mamba_proj_bias"}
_FOLDER = replace(
    granitemoe.FOLDER,
    keys={**granitemoe.FOLDER.keys, **_KEYS},
    settings=_settings,
    restore=lambda config, tensors: recurrent.restore(config, granitemoe.restore(config, tensors)),
)
FAMILY = Family(
    "GraniteMoeHybridForCausalLM",
    GraniteHybrid,
    read_config,
    MODULES,
    adapt,
    _GGUF,
    separate=separate,
    folder=_FOLDER,
)
