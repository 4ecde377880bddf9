"""RoPE's settings in a Hugging Face config.json."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from ..fields import Fields
from ..layers.rope import RopeConfig, yarn_magnitude

_ORIGINAL = "original_max_position_embeddings"


def read_rope(
    fields: Fields, head_dim: int, partial: bool = False, aliases: Mapping[str, str] | None = None
) -> RopeConfig:
    """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.

    `partial` says that the family can rotate part of a head. `aliases` are its other names for scalings.
    """
    theta = fields.get("rope_theta", float, 10000.0)
    ropes = {
        read_rope_table(fields, fields.table(key), head_dim, theta, partial, aliases)
        for key in [key for key in ("rope_parameters", "rope_scaling") if key in fields] or ["rope_scaling"]
    }
    if len(ropes) > 1:
        raise fields.error("rope_scaling", "contradicts rope_parameters. Remove one of them")
    return ropes.pop()


def without_axes(fields: Fields) -> Fields:
    """Drops the keys that share RoPE out among three axes. Text has the same position on all three."""
    tables = {key: fields.table(key).values for key in ("rope_parameters", "rope_scaling") if key in fields}
    return fields.with_values(
        {key: {k: v for k, v in table.items() if not k.startswith("mrope_")} for key, table in tables.items()}
    )


def read_ropes(
    fields: Fields, head_dim: int, theta: float, window_theta: float
) -> tuple[RopeConfig, RopeConfig]:
    """Returns the RoPE of the full layers and that of the windowed ones. `rope_scaling` is for the first."""
    tables = fields.table("rope_parameters")
    values = tables.table("full_attention").values | fields.table("rope_scaling").values
    full = Fields(values, fields.where, "rope_scaling." if "rope_scaling" in fields else "rope_parameters.")
    windowed = tables.table("sliding_attention")
    tables.refuse_unread()
    full_rope = read_rope_table(fields, full, head_dim, theta)
    return full_rope, read_rope_table(fields, windowed, head_dim, window_theta)


def read_rope_table(
    fields: Fields,
    table: Fields,
    head_dim: int,
    theta: float,
    partial: bool = False,
    aliases: Mapping[str, str] | None = None,
) -> RopeConfig:
    """Reads one table of RoPE settings. What it leaves out comes from `fields`, the config around it."""
    scaling = table.get("rope_type", str, table.get("type", str, "default"))
    scaling = (aliases or {}).get(scaling, scaling)
    if scaling not in _READERS:
        raise table.error("rope_type", f"is {scaling!r}. Supported: {', '.join(_READERS)}")
    share = table.get("partial_rotary_factor", float, fields.get("partial_rotary_factor", float, 1.0))
    if share != 1 and not partial:
        raise table.error("partial_rotary_factor", "is not supported in this family")
    if not 0 < share <= 1:
        raise table.error("partial_rotary_factor", "must be above 0 and at most 1")
    rope = RopeConfig(table.get("rope_theta", float, theta), int(head_dim * share), scaling)
    rope = _READERS[scaling](rope, table, fields)
    table.refuse_unread()
    return rope


def _default(rope: RopeConfig, table: Fields, fields: Fields) -> RopeConfig:
    table.get(_ORIGINAL, int, 0)
    return rope


def _linear(rope: RopeConfig, table: Fields, fields: Fields) -> RopeConfig:
    return replace(rope, factor=table.get("factor", float))


def _llama3(rope: RopeConfig, table: Fields, fields: Fields) -> RopeConfig:
    factors = {key: table.get(key, float) for key in ("factor", "low_freq_factor", "high_freq_factor")}
    return replace(rope, original_max_len=fields.get(_ORIGINAL, int, table.get(_ORIGINAL, int)), **factors)


def _yarn(rope: RopeConfig, table: Fields, fields: Fields) -> RopeConfig:
    original, factor = _original_length_and_factor(table, fields)
    weight, divisor = table.get("mscale", float, 0.0), table.get("mscale_all_dim", float, 0.0)
    if min(weight, divisor) < 0:
        raise table.error("mscale", "and mscale_all_dim must be positive")
    magnitude = yarn_magnitude(factor)
    if weight and divisor:
        magnitude = yarn_magnitude(factor, weight) / yarn_magnitude(factor, divisor)
    table.get("finetuned", bool, False)
    # These two are the spellings of YaRN's authors, which vLLM reads and transformers does not.
    magnitude *= table.get("attn_factor", float, 1.0)
    if table.get("extrapolation_factor", float, 1.0) != 1:
        raise table.error("extrapolation_factor", "must be 1")
    return replace(
        rope,
        factor=factor,
        original_max_len=original,
        magnitude=table.get("attention_factor", float, magnitude),
        beta_fast=table.get("beta_fast", float, 0.0) or rope.beta_fast,
        beta_slow=table.get("beta_slow", float, 0.0) or rope.beta_slow,
        truncate=table.get("truncate", bool, True),
    )


def _longrope(rope: RopeConfig, table: Fields, fields: Fields) -> RopeConfig:
    original, factor = _original_length_and_factor(table, fields)
    return replace(
        rope,
        original_max_len=original,
        magnitude=table.get("attention_factor", float, math.sqrt(1 + math.log(max(factor, 1), original))),
        divisors=table.get("short_factor", tuple[float, ...]),
        long_divisors=table.get("long_factor", tuple[float, ...]),
    )


def _original_length_and_factor(table: Fields, fields: Fields) -> tuple[int, float]:
    """Returns the length that the model was first trained on, and the factor by which it was extended."""
    longest = fields.get("max_position_embeddings", int)
    original = fields.get(_ORIGINAL, int, table.get(_ORIGINAL, int, longest))
    if original < 2:
        raise table.error(_ORIGINAL, "must be at least 2")
    return original, table.get("factor", float, longest / original)


_READERS: dict[str, Callable[[RopeConfig, Fields, Fields], RopeConfig]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
