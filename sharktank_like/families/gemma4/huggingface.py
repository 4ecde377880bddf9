"""Gemma 4 as a Hugging Face checkpoint."""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from typing import Any

from ...fields import Fields
from ...layers.experts import STACKS
from ...layers.rope import RopeConfig
from ...model.config import ModelConfig
from .. import gemma3, llama, sparse, wrappers
from ..family import Family
from ..folder_style import FolderStyle, activation_name, window_types
from ..rope_settings import read_rope_table
from ..rope_tables import rope_table
from ..settings import read_activation, refuse_features, with_window
from ..tensor_names import Tensors, renamed
from .blocks import Gemma4
from .gguf import STYLE

_LOG = logging.getLogger(__name__)
_DEFAULTS = gemma3.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30}
_VECTORS = (".layer_scalar", ".router.scale", ".router.per_expert_scale")
_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def read_config(fields: Fields) -> ModelConfig:
    if fields.values.get("use_bidirectional_attention") == "vision":  # Text is causal.
        fields = fields.with_values({"use_bidirectional_attention": False})
    own = ("sliding_window", "layer_types", "per_layer_config", "final_logit_softcapping", "num_experts")
    refuse_features(fields, supported=own)
    ropes = fields.with_defaults({"rope_parameters": _ROPES}).table("rope_parameters")
    config = llama.read_shape(
        fields, Gemma4, "gemma4_text", _DEFAULTS,
        lambda fields, size: _read_rope(fields, ropes.table("sliding_attention"), size),
    )  # fmt: skip
    config = replace(
        config,
        full_head_dim=config.head_dim,
        full_kv_heads=config.kv_heads,
        full_rope=config.rope,
        activation=read_activation(fields, "hidden_activation", "gelu_pytorch_tanh"),
        biases=llama.attention_biases(fields),
        keys_are_values=fields.get("attention_k_eq_v", bool, False),
    )
    windowed = (i for i in range(config.layers - 1) if (i + 1) % 6)
    config = with_window(config, fields, fields.get("sliding_window", int, 512), windowed)
    if config.layers - 1 in config.windowed_layers:
        raise fields.error("layer_types", "must end in full_attention")
    size = fields.get("hidden_size_per_layer_input", int, 256)
    if size and fields.get("vocab_size_per_layer_input", int, 262144) != config.vocab_size:
        raise fields.error("vocab_size_per_layer_input", "must equal vocab_size")
    if fields.get("enable_moe_block", bool, False):
        experts, chosen, inner = (
            fields.get(key, int) for key in ("num_experts", "top_k_experts", "moe_intermediate_size")
        )
        config = replace(config, experts=experts, chosen_experts=chosen, expert_size=inner)
    return replace(
        _with_full_layers(config, fields, ropes.table("full_attention")),
        sharing_layers=fields.get("num_kv_shared_layers", int, 0),
        double_mlp=fields.get("use_double_wide_mlp", bool, False),
        layer_input_size=size,
        logit_cap=fields.get("final_logit_softcapping", float, 0.0),
    )


def _read_rope(fields: Fields, table: Fields, head_dim: int) -> RopeConfig:
    return read_rope_table(fields, table, head_dim, table.get("rope_theta", float))


def _with_full_layers(config: Gemma4, fields: Fields, rope: Fields) -> Gemma4:
    """Reads the sizes of the full layers. Google's configs give them once, and transformers' per layer."""
    head_dim = fields.get("global_head_dim", int, 512)
    kv_heads = fields.get("num_global_key_value_heads", int, config.kv_heads)
    kv_heads = kv_heads if config.keys_are_values else config.kv_heads
    if "per_layer_config" in fields.nulls | fields.values.keys():
        table = fields.table("per_layer_config")
        layers = {key.lstrip("0") or "0": table.table(key) for key in table.values}
        each = next(iter(layers.values()), table)
        head_dim = each.get("head_dim", int, config.head_dim)
        kv_heads = each.get("num_key_value_heads", int, config.kv_heads)
        each.refuse_unread()
        full = {str(i): each.values for i in range(config.layers) if i not in config.windowed_layers}
        if layers and {key: own.values for key, own in layers.items()} != full:
            raise fields.error("per_layer_config", "must have the same for each full layer, and no others")
    share = 1.0
    if rope.values.get("rope_type") == "proportional":
        if not 0 <= (share := rope.get("partial_rotary_factor", float, 1.0)) <= 1:
            raise rope.error("partial_rotary_factor", "must be from 0 to 1")
        linear = {"rope_type": "linear", "partial_rotary_factor": 1.0}
        rope = rope.with_defaults({"factor": 1.0}).with_values(linear)
    config = replace(config, full_head_dim=head_dim, full_kv_heads=kv_heads)
    return replace(
        config, full_rope=_read_rope(fields, rope, head_dim), turning_pairs=int(share * head_dim // 2)
    )


def separate(config: Gemma4, tensors: Tensors) -> Tensors:
    tensors = wrappers.language_model(
        tensors, ("vision_tower", "embed_vision", "audio_tower", "embed_audio", "vision_embedder")
    )
    layers = "|".join(map(str, range(config.layers - config.sharing_layers, config.layers)))
    if spare := {
        name for name in tensors if re.match(rf"model\.layers\.({layers})\.self_attn\.(k|v|kv)_", name)
    }:
        _LOG.warning("Layers that share a cache do not use their %d tensors for k and v.", len(spare))
    tensors = {name: tensor for name, tensor in tensors.items() if name not in spare}
    tensors = renamed(tensors, {name: f"{name}.weight" for name in _VECTORS})
    return sparse.by_expert(config, tensors) if config.experts else tensors


def _settings(config: Gemma4) -> dict[str, Any]:
    rope, share = config.full_rope, 2 * config.turning_pairs / config.full_head_dim
    full = {"rope_type": "proportional", "rope_theta": rope.theta, "partial_rotary_factor": share}
    # A GGUF file has a divisor for each frequency, and the first frequency is 1 without it.
    full["factor"] = round(1 / rope.table().frequencies[0], 4)
    settings = {
        "rope_parameters": {
            "full_attention": full,
            "sliding_attention": rope_table(config.rope, config.head_dim),
        },
        "rope_scaling": None,
        "hidden_activation": activation_name(config),
        "vocab_size_per_layer_input": config.vocab_size,
        "final_logit_softcapping": config.logit_cap or None,
        "enable_moe_block": bool(config.experts),
        **window_types(config),
    }
    experts = {"num_experts": config.experts, "top_k_experts": config.chosen_experts}
    return settings | (experts | {"moe_intermediate_size": config.expert_size} if config.experts else {})


def read_wrapper(fields: Fields) -> ModelConfig:
    return wrappers.tied_as_wrapper(read_config(fields.table("text_config")), fields, True)


_OWN = {
    "layer_output_scale": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_norm": "router.scale",
    "ffn_exps_scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps": f"experts.{part}_proj" for part in ("gate", "up", "down")},
}
MODULES = gemma3.MODULES | {
    f"blk.{{}}.{ours}": f"model.layers.{{}}.{theirs}" for ours, theirs in _OWN.items()
}
MODULES |= {
    "token_embd_per_layer": "model.embed_tokens_per_layer",
    "token_embd_proj": "model.per_layer_model_projection",
    "token_embd_norm": "model.per_layer_projection_norm",
}
_FOLDER = FolderStyle(
    {
        "full_head_dim": "global_head_dim",
        "full_kv_heads": "num_global_key_value_heads",
        "keys_are_values": "attention_k_eq_v",
        "sharing_layers": "num_kv_shared_layers",
        "double_mlp": "use_double_wide_mlp",
        "layer_input_size": "hidden_size_per_layer_input",
    },
    _settings,
    sparse.joined,
    {f"{name}.weight": name for name in _VECTORS},
    STACKS,
)
FAMILY = Family(
    "Gemma4ForCausalLM", Gemma4, read_config, MODULES, llama.adapt, STYLE, separate=separate, folder=_FOLDER
)
MULTIMODAL = replace(
    FAMILY, model_class="Gemma4ForConditionalGeneration", read_config=read_wrapper, gguf=None
)


def read_unified(fields: Fields) -> ModelConfig:
    """Gemma 4 12B's class has other defaults, and neither experts nor per-layer embeddings."""
    fields = fields.with_defaults({"sliding_window": 1024, "max_position_embeddings": 262144})
    return read_config(fields.with_values({"hidden_size_per_layer_input": 0, "enable_moe_block": False}))


UNIFIED = replace(FAMILY, model_class="Gemma4UnifiedForCausalLM", read_config=read_unified, gguf=None)
UNIFIED_MULTIMODAL = replace(
    UNIFIED,
    model_class="Gemma4UnifiedForConditionalGeneration",
    read_config=lambda fields: wrappers.tied_as_wrapper(
        read_unified(fields.table("text_config")), fields, True
    ),
)
