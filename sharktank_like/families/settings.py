"""The settings of a Hugging Face config.json that families share."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ..fields import Fields
from ..model.config import ModelConfig

C = TypeVar("C", bound=ModelConfig)

#: These settings change the maths, except when they have one of the listed values.
_FEATURES: dict[str, tuple[Any, ...]] = {
    "alibi": (False,),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "layer_types": (),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": (),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "partial_rotary_factor": (1,),
    "per_layer_config": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "sliding_window": (),
    "use_bidirectional_attention": (False,),
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


def refuse_features(fields: Fields, supported: tuple[str, ...] = ()) -> None:
    """Refuses a config that turns on a feature other than those that the family has `supported`."""
    for key, harmless in _FEATURES.items():
        if key not in fields or key in supported:
            continue
        if not harmless or fields.get(key, bool if isinstance(harmless[0], bool) else float) not in harmless:
            raise fields.error(key, f"is {fields.values[key]!r:.60}, which is not supported in this family")


def require(fields: Fields, fixed: Mapping[str, Any]) -> None:
    """Refuses a config that gives one of these keys another value."""
    for key, value in fixed.items():
        if fields.get(key, type(value), value) != value:
            raise fields.error(key, f"must be {value!r}")


def narrowed(config: ModelConfig, cls: type[C], architecture: str) -> C:
    """Returns the config as one of its base class `cls`, for a model that uses nothing more."""
    shared = {field.name: getattr(config, field.name) for field in dataclasses.fields(cls)}
    return replace(cls(**shared), architecture=architecture)


def read_activation(fields: Fields, key: str, default: str) -> str:
    name = fields.get(key, str, default)
    if name not in _ACTIVATIONS:
        raise fields.error(key, f"is {name!r}. Supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_window(fields: Fields, default: int) -> int:
    """Returns 0 for a null, which turns the window off, and `default` if the key is absent."""
    return 0 if "sliding_window" in fields.nulls else fields.get("sliding_window", int, default)


def with_window(config: C, fields: Fields, window: int, layers: Iterable[int]) -> C:
    """Gives a window to the layers that `layer_types` marks, or else to `layers`."""
    config.check(fields.where)
    if "layer_types" in fields:
        kinds = fields.get("layer_types", tuple[str, ...])
        if len(kinds) != config.layers or set(kinds) - {"full_attention", "sliding_attention"}:
            raise fields.error("layer_types", "must say full_attention or sliding_attention for each layer")
        layers = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
        if layers and not window:
            raise fields.error("layer_types", "names sliding_attention, but there is no sliding window")
    windowed = tuple(layers) if window else ()
    return replace(config, window=window if windowed else 0, windowed_layers=windowed)
