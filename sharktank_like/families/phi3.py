"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and RoPE that may cover part of a head."""

from __future__ import annotations

import functools
import itertools

from tank_runtime.errors import SourceError

from ..checkpoint import LazyTensor
from ..config import ModelConfig
from ..fields import Fields
from ..layers.attention import QKV
from ..layers.mlp import GATE_UP
from . import llama
from .base import Family, GgufStyle, Tensors, read_window, refuse_features, with_window
from .rope_settings import read_rope

#: Each fused module: our linears, and Llama's names for its parts.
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
    """Splits the fused modules, with whatever scales they have."""
    result: Tensors = {}
    for name, tensor in llama.adapt(config, tensors).items():
        module = next((module for module in _FUSED if f".{module}." in name), None)
        pieces = {name: tensor}
        if module:
            linears, parts = _FUSED[module]
            names = [name.replace(module, part) for part in parts]
            pieces = dict(zip(names, _split(name, tensor, config.outputs(linears)), strict=True))
        if repeated := pieces.keys() & result.keys():
            raise SourceError(f"The checkpoint holds {min(repeated)} both alone and in a fused tensor.")
        result |= pieces
    return result


def _split(name: str, tensor: LazyTensor, rows: list[int]) -> list[LazyTensor]:
    """A weight has a row for each output. A scale may instead have one for all, each part or each block."""
    shape, is_scale = tensor.type.shape, "scale" in name.rpartition("_proj.")[2]
    if is_scale and shape[:1] in ((), (1,)):
        return [tensor] * len(rows)
    if is_scale and shape == (len(rows),):
        sizes = [1] * len(rows)
    elif shape and shape[0] == sum(rows):
        sizes = rows
    elif is_scale and shape[0] and not any(size * shape[0] % sum(rows) for size in rows):
        sizes = [size * shape[0] // sum(rows) for size in rows]
    else:
        raise SourceError(f"{name} is {tensor.type}, which cannot be split into parts of {rows} outputs.")

    starts = itertools.accumulate(sizes, initial=0)
    return [tensor.rows(start, size) for start, size in zip(starts, sizes, strict=False)]


_GGUF = GgufStyle("phi3", fused=True, scalings=("default", "longrope"))
FAMILY = Family(
    "Phi3ForCausalLM", llama.Llama, read_config, llama.MODULES, adapt, _GGUF, "modeling_phi3.Phi3ForCausalLM"
)
