"""Qwen3.5 as llama.cpp stores it: its own keys, and value heads in another order."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...fields import Fields
from .. import sparse
from ..gguf_style import GgufStyle
from ..tensor_names import Tensors
from .blocks import Qwen35

_KEYS = {
    "ssm.conv_kernel": "taps",
    "ssm.state_size": "key_dim",
    "ssm.group_count": "key_heads",
    "ssm.time_step_rank": "value_heads",
}
_MARKS, _INTERVAL = "attention.recurrent_layers", "full_attention_interval"


def _read(config: Qwen35, fields: Fields, tensors: dict[str, Any]) -> Qwen35:
    return replace(read_layers(config, fields, tensors), tiled=config.value_heads > config.key_heads)


def read_layers(config: Qwen35, fields: Fields, tensors: dict[str, Any]) -> Qwen35:
    fields.get("rope.dimension_sections", tuple[int, ...], ())
    layers = min(config.layers, 2**11)
    interval = max(fields.get(_INTERVAL, int, 4), 1)
    marks = fields.get(_MARKS, tuple[bool, ...], [(i + 1) % interval for i in range(layers)])
    return replace(
        config,
        recurrent_layers=tuple(i for i, mark in enumerate(marks[:layers]) if mark),
        value_dim=fields.get("ssm.inner_size", int) // max(config.value_heads, 1),
    )


def _interval(config: Qwen35) -> int:
    """Older builds of llama.cpp know only this, and not `_MARKS`. They refuse a file that has no period."""
    return 1 + min(set(range(config.layers)) - set(config.recurrent_layers))


def layer_keys(config: Qwen35) -> dict[str, Any]:
    return {
        _INTERVAL: _interval(config),
        "ssm.inner_size": config.value_heads * config.value_dim,
        _MARKS: [layer in config.recurrent_layers for layer in range(config.layers)],
    }


def _with_heads_transposed(config: Qwen35, tensors: Tensors, rows: int) -> Tensors:
    """Lays the value heads out in this many `rows`, and takes them by columns."""
    heads, size = config.value_heads, config.value_dim
    order = torch.arange(heads).view(rows, -1).T.flatten()

    def reordered(values: Tensor, axis: int, each: int) -> Tensor:
        """Reorders the value heads, which are at the end of `axis` and have `each` elements."""
        rest, own = values.split([values.shape[axis] - heads * each, heads * each], axis)
        return torch.cat(
            [rest, own.unflatten(axis, (heads, -1)).index_select(axis, order).flatten(axis, axis + 1)], axis
        )

    places = dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), (0, 1))
    places |= {
        "attn_qkv": (0, size),
        "attn_gate": (0, size),
        "ssm_conv1d": (0, size * config.taps),
        "ssm_out": (1, size),
    }
    written = {}
    for name, tensor in tensors.items():
        if place := places.get(name.split(".")[-2]):
            tensor = tensor.map(functools.partial(reordered, axis=place[0], each=place[1]))
        written[name] = tensor
    return written


def untiled(config: Qwen35, tensors: Tensors) -> tuple[Qwen35, Tensors]:
    """Returns the model with its value heads in transformers' order."""
    if not config.tiled:
        return config, tensors
    rows = config.value_heads // config.key_heads
    return replace(config, tiled=False), _with_heads_transposed(config, tensors, rows)


def _write(config: Qwen35, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    written = tensors if config.tiled else _with_heads_transposed(config, tensors, config.key_heads)
    pairs = config.rope.dim // 2
    sections = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]
    return layer_keys(config) | {"rope.dimension_sections": sections}, written


DENSE_STYLE = GgufStyle(
    "qwen35",
    dtype="bf16",
    settings=_KEYS,
    names={".ssm_a.weight": ".ssm_a"},
    read=_read,
    write=_write,
    handled=("recurrent_layers", "value_dim", "tiled"),
)
SPARSE_STYLE = replace(
    DENSE_STYLE,
    architecture="qwen35moe",
    settings=_KEYS | sparse.GGUF_KEYS | {"expert_feed_forward_length": "expert_size"},
    inner_key="expert_shared_feed_forward_length",
)
