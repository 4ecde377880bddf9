"""A model's shape from GGUF metadata. A key of the architecture that is not understood is an error."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ...families import FAMILIES, GgufStyle
from ...fields import Fields
from ...layers.rope import RopeConfig, yarn_magnitude
from ...model.config import ModelConfig
from ...tensor_names import BIAS, WEIGHT
from . import layout
from .reader import Stored

_LOG = logging.getLogger(__name__)
_EXTRAPOLATION = "rope.scaling.yarn_ext_factor"
#: These keys change the maths, except when they have the listed value.
_HARMLESS = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attn_logit_softcapping": 0,
    "expert_count": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_used_count": 0,
    "final_logit_softcapping": 0,
    _EXTRAPOLATION: 1,
    "tensor_data_layout": "Meta AI original pth",
}
_ORIGINAL = "rope.scaling.original_context_length"


def find_family(top: Fields) -> tuple[str, GgufStyle]:
    if (kind := top.get("general.type", str, "model")) != "model":
        raise top.error("general.type", f"is {kind!r:.60}. Give the file of a whole language model")
    name, styles = top.get("general.architecture", str), [(n, f.gguf) for n, f in FAMILIES.items() if f.gguf]
    styles += [(family, style.with_experts) for family, style in styles if style.with_experts]
    known = [(family, style) for family, style in styles if style.architecture == name]
    if not known:
        supported = ", ".join(sorted({style.architecture for _, style in styles}))
        raise top.error("general.architecture", f"is {name!r:.60}. Supported: {supported}")
    sparse = bool(top.get(f"{name}.expert_count", int, 0))
    return next((each for each in known if ("expert_count" in each[1].settings) == sparse), known[0])


def read_config(top: Fields, tensors: dict[str, Stored]) -> tuple[ModelConfig, GgufStyle]:
    """Returns the config and the family's style. It removes from `tensors` those that became settings."""
    family, style = find_family(top)
    fields = Fields(_own_settings(top.values, style.architecture + "."), top.where, style.architecture + ".")
    for key, harmless in _HARMLESS.items():
        if fields.values.get(key) == harmless:
            fields.get(key, type(harmless))
    layout.respell(tensors, {theirs: ours for ours, theirs in style.names.items()})

    def size(key: str, *default: int) -> int:
        if key in style.by_layer and fields.values.get(key):
            return next(filter(None, fields.get(key, tuple[int, ...])), 0)
        return fields.get(key, int, *default)

    hidden, heads = size("embedding_length"), size("attention.head_count")
    head_dim = size(style.head_key, hidden // max(heads, 1))
    if (
        style.head_key == "attention.key_length"
        and fields.get("attention.value_length", int, head_dim) != head_dim
    ):
        raise fields.error("attention.value_length", "differs from key_length, which is not supported")
    table = tensors.get("token_embd" + WEIGHT)
    biased = _biased_linears(tensors)
    biased |= set(layout.FUSED["attn_qkv"] if "attn_qkv" in biased else ())
    eps_keys = [key for key in style.eps_keys if key in fields] or style.eps_keys[-1:]
    eps, *_ = (fields.get(key, float) for key in eps_keys)
    cls = FAMILIES[family].config_class
    own: dict[str, Any] = {
        name: _decimal(value)
        if isinstance(value := fields.get(key, type(getattr(cls, name))), float)
        else value
        for key, name in style.settings.items()
        if key in fields or key not in style.optional
    }
    config = cls(
        **own,
        architecture=family,
        vocab_size=fields.get("vocab_size", int, table.shape[0] if table else 1),
        hidden_size=hidden,
        intermediate_size=size(style.inner_key),
        layers=_without_nextn(fields, tensors),
        heads=heads,
        kv_heads=size("attention.head_count_kv", heads),
        head_dim=head_dim,
        norm_eps=_decimal(eps),
        max_seq_len=top.get(layout.CONTEXT_LENGTH, int, fields.get("context_length", int)),
        rope=_rope(fields, head_dim, tensors, style),
        activation=style.activation,
        tied_embeddings="output" + WEIGHT not in tensors,
        biases=tuple(name for name in style.biases if name in biased),
    )
    size("feed_forward_length", 0)
    config = style.read(config, fields, tensors)
    config.check(top.where)
    keys = [layout.EOS_IDS, *(f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))]
    ids = [token for key in keys for token in top.get(key, tuple[int, ...], ())]
    eos = tuple(dict.fromkeys(token for token in ids if 0 <= token < config.vocab_size))
    config = replace(style.complete(_with_window(config, fields, style)), eos_token_ids=eos)
    if fields.get("pooling_type", int, 0) not in (0, *layout.POOLINGS):
        raise fields.error("pooling_type", "must be none, mean, cls or last")
    fields.refuse_unread()
    config.check(top.where)
    return config, style


def _own_settings(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    for key in ("feed_forward_length", "attention.head_count", "attention.head_count_kv"):
        if isinstance(own.get(key), list) and len(set(own[key])) == 1:
            own[key] = own[key][0]
    return own


def _without_nextn(fields: Fields, tensors: dict[str, Stored]) -> int:
    """Returns the number of layers, and drops the multi-token prediction blocks that follow them."""
    blocks = fields.get("block_count", int)
    layers = blocks - fields.get("nextn_predict_layers", int, 0)
    numbers = {name: re.match(r"blk\.([0-9]{1,4})\.", name) for name in tensors}
    if extra := [name for name, match in numbers.items() if match and layers <= int(match[1]) < blocks]:
        _LOG.warning("tank runs the language model only, and leaves out the %d tensors of mtp.", len(extra))
    for name in extra:
        del tensors[name]
    return layers


def _decimal(value: float) -> float:
    """Returns the decimal number that the config had before it was rounded to f32."""
    return float(f"{value:.7g}")


def _rope(fields: Fields, head_dim: int, tensors: dict[str, Stored], style: GgufStyle) -> RopeConfig:
    scaling = fields.get("rope.scaling.type", str, "linear")
    factor = fields.get("rope.scaling.factor", float, fields.get("rope.scale_linear", float, 0.0)) or 1.0
    original = fields.get(_ORIGINAL, int, fields.get("context_length", int))
    fields.get("rope.scaling.finetuned", bool, False)
    rope = RopeConfig(
        theta=fields.get("rope.freq_base", float, 10000.0),
        dim=fields.get("rope.dimension_count", int, head_dim),
        magnitude=fields.get("rope.scaling.attn_factor", float, 1.0),
    )
    if scaling not in ("none", "linear", "yarn", "longrope"):
        raise fields.error("rope.scaling.type", f"is {scaling!r:.60}. Supported: linear, yarn, longrope")
    if scaling == "yarn":
        # Ministral's files hold `mscale_all_dim` here. llama.cpp takes `mscale` to be 1.
        divisor = yarn_magnitude(factor, fields.get("rope.scaling.yarn_log_multiplier", float, 0.0))
        return replace(
            rope,
            scaling="yarn",
            factor=factor,
            original_max_len=original,
            magnitude=rope.magnitude * _yarn_magnitude(fields, factor) / divisor,
            beta_fast=fields.get("rope.scaling.yarn_beta_fast", float, rope.beta_fast),
            beta_slow=fields.get("rope.scaling.yarn_beta_slow", float, rope.beta_slow),
            truncate=fields.get("rope.scaling.yarn_truncate", bool, style.yarn_truncate),
        )
    factor = factor if scaling == "linear" else 1.0

    def divisors(name: str) -> tuple[float, ...]:
        if name not in tensors or tensors[name].shape != (rope.dim // 2,):
            raise fields.error("rope.dimension_count", f"calls for {name} with {rope.dim // 2} values")
        return tuple(value * factor for value in tensors.pop(name).lazy("f32").load().tolist())

    if scaling == "longrope" or layout.ROPE_LONG in tensors:
        short, long = divisors(layout.ROPE_SHORT), divisors(layout.ROPE_LONG)
        original = fields.get(_ORIGINAL, int)
        return replace(
            rope, scaling="longrope", original_max_len=original, divisors=short, long_divisors=long
        )
    if layout.ROPE_FREQS in tensors:
        return replace(rope, scaling="divisors", divisors=divisors(layout.ROPE_FREQS))
    return rope if factor == 1 else replace(rope, scaling="linear", factor=factor)


def _yarn_magnitude(fields: Fields, factor: float) -> float:
    """llama.cpp's converter saves two settings under one key, so this has to tell them apart.

    transformers' `attention_factor` is the whole magnitude. The `attn_factor` of YaRN's authors multiplies
    the usual one. Published models use the first to repeat the usual one, and the second to cancel it.
    """
    key, usual = "rope.scaling.yarn_attn_factor", yarn_magnitude(factor)
    if key not in fields:
        return usual
    value = fields.get(key, float)
    # Only the authors' spelling has an `extrapolation_factor`.
    if _EXTRAPOLATION in fields or math.isclose(value * usual, 1, rel_tol=1e-3):
        return value * usual
    if math.isclose(value, usual, rel_tol=1e-3):
        return value
    raise fields.error(
        key,
        f"is {value:.6g}, and the file does not say whether that is YaRN's whole magnitude (a config's "
        "attention_factor) or multiplies it (attn_factor). Use the original checkpoint",
    )


def _with_window(config: ModelConfig, fields: Fields, style: GgufStyle) -> ModelConfig:
    key = "attention.sliding_window_pattern"
    window = fields.get("attention.sliding_window", int, 0)
    own: dict[str, Any] = {}
    if isinstance(fields.values.get(key), list):
        marked = list(fields.get(key, tuple[bool, ...]))
        if len(marked) != config.layers:
            raise fields.error(key, "must have a value for each layer")
    else:
        period = fields.get(key, int, style.window_period)
        marked = [not period or (layer + 1) % period != 0 for layer in range(config.layers)]
    if style.window_period and style.window_rope:
        theta = fields.get("rope.freq_base_swa", float, style.window_theta or config.rope.theta)
        own["window_rope"] = RopeConfig(theta, config.rope.dim)
    layers = tuple(layer for layer in range(config.layers) if window and marked[layer])
    return replace(config, window=window, windowed_layers=layers, **own) if layers else config


def _biased_linears(names: Collection[str]) -> set[str]:
    """The first block that has a kind of linear decides for it, so that a stray bias is the one refused."""
    first: dict[str, str] = {}
    linears = (name.removesuffix(WEIGHT) for name in names if name.endswith(WEIGHT))
    for linear in sorted(linears, key=lambda name: (len(name), name)):
        first.setdefault(linear.rpartition(".")[2], linear)
    return {kind for kind, linear in first.items() if linear + BIAS in names}
