"""Gemma 4 as llama.cpp stores it. The usual keys describe the full layers, and `_swa` ones the others."""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from typing import Any

import torch

from ...fields import Fields
from ...layers.rope import RopeConfig
from ...tensors import LazyTensor, TensorType
from .. import sparse
from ..gguf_style import GgufStyle
from ..tensor_names import Tensors
from .blocks import Gemma4

_LOG = logging.getLogger(__name__)
_MARKS, _KV_HEADS, _INNER = (
    "attention.sliding_window_pattern",
    "attention.head_count_kv",
    "feed_forward_length",
)
_KEYS = sparse.GGUF_KEYS | {
    "expert_feed_forward_length": "expert_size",
    "attention.shared_kv_layers": "sharing_layers",
    "embedding_length_per_layer_input": "layer_input_size",
    "final_logit_softcapping": "logit_cap",
}
#: llama.cpp stops a pair from rotating by dividing its frequency by this.
_STILL = 1e30


def _by_layer(config: Gemma4, marks: list[bool]) -> dict[str, list[int]]:
    first_doubled = config.layers - config.sharing_layers if config.double_mlp else config.layers
    return {
        _KV_HEADS: [config.kv_heads if mark else config.full_kv_heads for mark in marks],
        _INNER: [config.intermediate_size * (1 if i < first_doubled else 2) for i in range(len(marks))],
    }


def _read(config: Gemma4, fields: Fields, tensors: dict[str, Any]) -> Gemma4:
    marks = list(fields.get(_MARKS, tuple[bool, ...]))
    if len(marks) != config.layers or all(marks):
        raise fields.error(_MARKS, "must have a value for each layer, and mark a full one")
    given = {key: list(fields.get(key, tuple[int, ...])) for key in (_KV_HEADS, _INNER)}
    given = {key: values * len(marks) if len(values) == 1 else values for key, values in given.items()}
    kv_heads, full = dict(zip(marks, given[_KV_HEADS], strict=False)), marks.index(False)
    size = fields.get("attention.key_length_swa", int)
    if fields.get("attention.value_length_swa", int, size) != size:
        raise fields.error(
            "attention.value_length_swa", "differs from key_length_swa, which is not supported"
        )
    config = replace(
        config,
        head_dim=size,
        kv_heads=kv_heads.get(True, config.kv_heads),
        rope=RopeConfig(
            fields.get("rope.freq_base_swa", float), fields.get("rope.dimension_count_swa", int, size)
        ),
        full_head_dim=config.head_dim,
        full_kv_heads=kv_heads.get(False, config.kv_heads),
        full_rope=config.rope,
        turning_pairs=sum(divisor < _STILL / 2 for divisor in config.rope.divisors),
        keys_are_values=not tensors.keys() & {f"blk.{full}.attn_{part}.weight" for part in ("v", "qkv")},
        double_mlp=len(set(given[_INNER])) > 1,
        window=fields.get("attention.sliding_window", int),
        windowed_layers=tuple(layer for layer, mark in enumerate(marks) if mark),
    )
    if (
        not (divisors := config.full_rope.divisors)
        or max(divisors[: config.turning_pairs], default=0) > _STILL / 2
    ):
        raise fields.error(
            "rope.dimension_count", "calls for rope_freqs.weight, with the pairs that turn first"
        )
    for key, values in _by_layer(config, marks).items():
        if given[key] != values:
            raise fields.error(key, "differs between layers in a way that Gemma 4 does not")
    spare = [
        name
        for name in tensors
        if (match := re.fullmatch(r"blk\.([0-9]{1,4})\.attn_(k|v|k_norm)\.weight", name))
        and config.layers - config.sharing_layers <= int(match[1]) < config.layers
    ]
    if spare:
        _LOG.warning("Layers that share a cache do not use their %d tensors for k and v.", len(spare))
    for name in spare:
        del tensors[name]
    return config


def _write(config: Gemma4, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    rope, marks = config.full_rope, [layer in config.windowed_layers for layer in range(config.layers)]
    plain, own = (torch.tensor(each.table().frequencies) for each in (RopeConfig(rope.theta, rope.dim), rope))
    divisors = torch.where(torch.arange(len(own)) < config.turning_pairs, plain / own, _STILL)
    return {
        **_by_layer(config, marks),
        **{f"attention.{part}_length": config.full_head_dim for part in ("key", "value")},
        **{f"attention.{part}_length_swa": config.head_dim for part in ("key", "value")},
        "rope.dimension_count": rope.dim,
        "rope.dimension_count_swa": config.rope.dim,
        "rope.freq_base": float(rope.theta),
        "rope.freq_base_swa": float(config.rope.theta),
    }, tensors | {"rope_freqs.weight": LazyTensor(TensorType.of(divisors), divisors.clone)}


def _lacks(config: Gemma4) -> str | None:
    first = config.layers - config.sharing_layers
    sources = (
        config.source(i) == first - 1 - (i in config.windowed_layers) for i in range(first, config.layers)
    )
    if first < 2 or not all(sources):
        return "shared caches other than those of a windowed layer and of the full one after it"
    if config.full_rope.magnitude != 1:
        return "an attention factor in RoPE"
    return None if config.windowed_layers else "no sliding window"


STYLE = GgufStyle(
    "gemma4",
    scalings=("default",),
    activation="gelu_tanh",
    dtype="bf16",
    settings=_KEYS,
    optional=tuple(_KEYS),
    by_layer=(_MARKS, _KV_HEADS, _INNER),
    names={
        "token_embd_per_layer.weight": "per_layer_token_embd.weight",
        "token_embd_proj.weight": "per_layer_model_proj.weight",
        "token_embd_norm.weight": "per_layer_proj_norm.weight",
        "ffn_gate_norm.weight": "ffn_gate_inp.scale",
        "ffn_exps_scale.weight": "ffn_down_exps.scale",
    },
    read=_read,
    write=_write,
    lacks=_lacks,
    handled=("full_head_dim", "full_kv_heads", "full_rope", "turning_pairs", "keys_are_values", "double_mlp"),
)
