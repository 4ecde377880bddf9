"""What the families with Mamba-2 layers share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..fields import Fields
from ..layers import Attention, Mamba2
from ..ops import RopeTable
from . import recurrent
from .gguf_style import GgufStyle
from .tensor_names import Tensors

M = TypeVar("M", bound="Mamba2Hybrid")
#: Maps our modules to those of a mixer in a checkpoint.
MODULES = {"ssm_in": "in_proj", "ssm_out": "out_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm"}
MODULES |= {"ssm_a": "A_log", "ssm_d": "D", "ssm_dt": "dt"}
_USES_ROPE = "rope.scaling.finetuned"


@dataclass(frozen=True)
class Mamba2Hybrid(recurrent.Hybrid):
    mamba_heads: int = 0
    mamba_head_dim: int = 0
    mamba_groups: int = 1
    state_size: int = 0
    conv_bias: bool = True
    #: Whether the linears before and after Mamba-2 have biases.
    mamba_bias: bool = False
    #: Whether attention uses RoPE. The recurrent layers already tell the order of tokens.
    rotates: bool = False

    def mamba(self, layer: int) -> Mamba2:
        sizes = self.mamba_heads, self.mamba_head_dim, self.mamba_groups, self.state_size, self.taps
        norm = self.norm(f"blk.{layer}.ssm_norm", self.mamba_heads * self.mamba_head_dim)
        biased = {"ssm_conv1d": self.conv_bias, "ssm_in": self.mamba_bias, "ssm_out": self.mamba_bias}
        return Mamba2(*sizes, layer, self.hidden_size, norm, tuple(name for name in biased if biased[name]))

    def attention(self, layer: int) -> Attention:
        attention = super().attention(layer)
        return (
            attention if self.rotates else replace(attention, rope=RopeTable((0.0,) * (self.rope.dim // 2)))
        )

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for name, most in {"mamba_heads": 1024, "mamba_head_dim": 256, "state_size": 256}.items():
            if not 1 <= getattr(self, name) <= most:
                yield f"{name} is {getattr(self, name)}, and must be from 1 to {most}"
        if self.mamba_groups < 1 or self.mamba_heads % self.mamba_groups:
            yield f"{self.mamba_heads} heads of Mamba-2 cannot form {self.mamba_groups} groups"


def refuse_step_limits(fields: Fields) -> None:
    """Configs spell "no limit" as JSON's Infinity, as a huge number, or in a table of transformers' own."""
    for key in fields.values.keys() & {"time_step_limit", "mamba_dt_limit"}:
        match fields.values[key]:
            case [0, None | "Infinity" | {"__float__": "Infinity"}]:
                pass
            case [0, int() | float() as most] if most >= 1e9:
                pass
            case other:
                raise fields.error(key, f"is {other!r:.60}. Only [0, Infinity] is supported")


def read_gguf(config: M, fields: Fields, tensors: dict[str, Any]) -> M:
    return replace(
        config,
        recurrent_layers=recurrent.gguf_layers_without(recurrent.KV_HEADS, config, fields),
        mamba_head_dim=fields.get("ssm.inner_size", int) // max(config.mamba_heads, 1),
        conv_bias=any(name.endswith(".ssm_conv1d.bias") for name in tensors),
        rotates=fields.get(_USES_ROPE, bool, True),
    )


def write_gguf(config: Mamba2Hybrid, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    settings = {"ssm.inner_size": config.mamba_heads * config.mamba_head_dim, _USES_ROPE: config.rotates}
    return {**settings, **recurrent.gguf_kv_heads(config)}, tensors


GGUF = GgufStyle(
    "mamba2",
    interleaved=True,
    dtype="bf16",
    settings={
        "ssm.conv_kernel": "taps",
        "ssm.state_size": "state_size",
        "ssm.group_count": "mamba_groups",
        "ssm.time_step_rank": "mamba_heads",
    },
    by_layer=(recurrent.KV_HEADS,),
    names={".ssm_a.weight": ".ssm_a", ".ssm_d.weight": ".ssm_d"},
    read=read_gguf,
    write=write_gguf,
    handled=("recurrent_layers", "mamba_head_dim", "conv_bias", "rotates"),
)
