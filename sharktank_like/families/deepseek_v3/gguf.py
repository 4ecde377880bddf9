"""DeepSeek V3 and GLM-4.7-Flash as llama.cpp stores them: `attn_kv_b` whole, or in parts for k and v."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...fields import Fields
from ...layers.rope import yarn_magnitude
from ...tensors import LazyTensor, TensorType
from .. import sigmoid_routed
from ..gguf_style import GgufStyle
from ..tensor_names import Tensors
from .blocks import DeepseekV3

_KEYS = {"attention.q_lora_rank": "query_latent_dim", "attention.kv_lora_rank": "latent_dim"}
#: This key holds a tenth of the config's `mscale_all_dim`.
_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
#: The layers and experts of DeepSeek V3 and R1, whose first files do not say that experts come in groups.
_V3_SHAPE = (61, 256)


def _read(config: DeepseekV3, fields: Fields, tensors: dict[str, Any]) -> DeepseekV3:
    config = sigmoid_routed.read_gguf(config, fields, tensors)
    if (config.layers, config.experts) == _V3_SHAPE and "expert_group_count" not in fields:
        config = replace(config, expert_groups=8, chosen_groups=4)
    # Where a file has the `_mla` lengths, the plain ones are those of the cache.
    key, value = (
        fields.get(f"attention.{part}_length_mla", int, fields.get(f"attention.{part}_length", int))
        for part in ("key", "value")
    )
    rope, multiplier = config.rope, fields.get(_MULTIPLIER, float, 0.0)
    if multiplier and rope.scaling == "yarn":  # `mscale` equals `mscale_all_dim`, so RoPE keeps its size.
        rope = replace(
            rope,
            magnitude=rope.magnitude * yarn_magnitude(rope.factor, multiplier) / yarn_magnitude(rope.factor),
        )
    return replace(
        config,
        kv_heads=1,
        key_dim=key - config.head_dim,
        value_dim=value,
        rope=rope,
        sharpness=yarn_magnitude(rope.factor, 10 * multiplier) ** 2,
    )


def _halves(config: DeepseekV3, layer: int) -> tuple[str, dict[str, tuple[int, ...]]]:
    """Returns the whole matrix's name, and the shapes of its two halves. The keys' half is transposed."""
    return f"blk.{layer}.attn_kv_b.weight", {
        f"blk.{layer}.attn_k_b.weight": (config.heads, config.latent_dim, config.key_dim),
        f"blk.{layer}.attn_v_b.weight": (config.heads, config.value_dim, config.latent_dim),
    }


def _join(config: DeepseekV3, tensors: Tensors) -> Tensors:
    """Joins each `attn_k_b` and `attn_v_b`. Those of a wrong shape stay, so that an error can name them."""

    def joined(keys: LazyTensor, values: LazyTensor) -> Tensor:
        return torch.cat([keys.load().mT, values.load()], 1).flatten(0, 1)

    tensors = dict(tensors)
    for name, parts in (_halves(config, layer) for layer in range(config.layers)):
        if name not in tensors and all(n in tensors and tensors[n].type.shape == s for n, s in parts.items()):
            keys, values = map(tensors.pop, parts)
            dtype = keys.type.dtype if keys.type.dtype == values.type.dtype else "f32"
            kind = TensorType(config.tensor_shapes()[name], dtype)
            tensors[name] = LazyTensor(kind, functools.partial(joined, keys, values))
    return tensors


def _write(config: DeepseekV3, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    def part(whole: LazyTensor, is_values: int) -> Tensor:
        heads = whole.load().unflatten(0, (config.heads, -1))
        return heads[:, config.key_dim :] if is_values else heads[:, : config.key_dim].mT

    tensors = dict(tensors)
    for name, parts in (_halves(config, layer) for layer in range(config.layers)):
        whole = tensors.pop(name)
        for i, (own, shape) in enumerate(parts.items()):
            tensors[own] = LazyTensor(TensorType(shape, whole.type.dtype), functools.partial(part, whole, i))
    settings: dict[str, Any] = {
        "attention.key_length": config.latent_dim + config.head_dim,
        "attention.value_length": config.latent_dim,
        "attention.key_length_mla": config.key_dim + config.head_dim,
        "attention.value_length_mla": config.value_dim,
        **sigmoid_routed.write_gguf(config, tensors)[0],
    }
    if config.rope.factor > 1:
        settings[_MULTIPLIER] = (config.sharpness**0.5 - 1) / math.log(config.rope.factor)
        settings["rope.scaling.attn_factor"] = 1.0
    return settings, tensors


def _lacks(config: DeepseekV3) -> str | None:
    if not math.isclose(config.rope.magnitude, 1) or (config.rope.factor > 1) != (config.sharpness > 1):
        return "YaRN whose mscale and mscale_all_dim differ or are absent"
    return sigmoid_routed.gguf_lacks(config) if config.shared_experts else "no shared expert"


STYLE = GgufStyle(
    "deepseek2",
    scalings=("default", "yarn"),
    dtype="bf16",
    settings=sigmoid_routed.GGUF_KEYS | _KEYS,
    optional=(*sigmoid_routed.GGUF_OPTIONAL, "attention.q_lora_rank"),
    head_key="rope.dimension_count",
    read=_read,
    write=_write,
    join=_join,
    lacks=_lacks,
    handled=("key_dim", "value_dim", "sharpness", "dense_layers", "normalized"),
)
