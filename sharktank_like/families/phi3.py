"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and RoPE that may cover part of a head."""

from __future__ import annotations

import functools

from ..fields import Fields
from ..model.config import ModelConfig
from ..tensor_names import GATE_UP, QKV
from . import llama
from .family import Family
from .folder_style import FolderStyle
from .gguf_style import GgufStyle
from .rope_settings import read_rope
from .settings import read_window, refuse_features, with_window
from .tensor_names import Tensors, join_fused, split_fused

#: Maps each fused module to the linears in it, under our names and under Llama's.
_FUSED = {
    "qkv_proj": (QKV, ("q_proj", "k_proj", "v_proj")),
    "gate_up_proj": (GATE_UP, ("gate_proj", "up_proj")),
}
_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
_read_rope = functools.partial(read_rope, partial=True, aliases={"su": "longrope", "yarn": "longrope"})


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("sliding_window", "partial_rotary_factor"))
    config = llama.read_shape(fields, llama.Llama, "phi3", _DEFAULTS, rope=_read_rope)
    return with_window(config, fields, read_window(fields, 0), range(config.layers))


def adapt(config: ModelConfig, tensors: Tensors) -> Tensors:
    fused = {
        module: dict(zip(parts, config.output_sizes(linears), strict=True))
        for module, (linears, parts) in _FUSED.items()
    }
    return split_fused(llama.adapt(config, tensors), fused)


_GGUF = GgufStyle("phi3", fused=True, scalings=("default", "longrope"))
_FOLDER = FolderStyle(
    restore=lambda config, tensors: join_fused(
        tensors, {module: parts for module, (_, parts) in _FUSED.items()}
    )
)
FAMILY = Family(
    "Phi3ForCausalLM",
    llama.Llama,
    read_config,
    llama.MODULES,
    adapt,
    _GGUF,
    "modeling_phi3.Phi3ForCausalLM",
    folder=_FOLDER,
)
