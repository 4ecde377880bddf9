"""Where GGUF's tensors differ from ours: the order of q's and k's rows, fused projections, and experts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...layers.delta_net import VECTORS, DeltaNet
from ...model.config import ModelConfig
from ...tensor_names import GATE_UP, QKV

#: The name of each fused tensor, and the linears whose rows it holds.
FUSED = {"attn_qkv": QKV, "ffn_up": GATE_UP}
#: Those that llama.cpp takes in every family that has their parts.
OPTIONAL = {
    "attn_qkv": QKV,
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
ROPE_FREQS, ROPE_SHORT, ROPE_LONG = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
#: By the value of `pooling_type`.
POOLINGS: dict[int, Any] = {1: "mean", 2: "first", 3: "last"}
#: Our own key. GGUF has keys for three EOS ids at most.
EOS_IDS = "tank.eos_token_ids"


def own_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Where GGUF's differ: experts and a convolution's taps are axes, and a matrix of one row is a vector."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in config.tensor_shapes().items():
        if experts := config.stacks.get(name.rpartition(".")[0]):
            shapes[name] = (experts, shape[0] // experts, *shape[1:])
        elif name.endswith("_inp_shexp.weight"):
            shapes[name] = shape[1:]
    nets = config.network.each(DeltaNet)
    return shapes | {f"blk.{net.layer}.{VECTORS['conv']}": (net.channels, net.taps) for net in nets}


def respell(tensors: dict[str, Any], endings: Mapping[str, str]) -> None:
    """A tensor that is there under both spellings keeps the other one, and is reported as unused."""
    for name, (old, new) in itertools.product(list(tensors), endings.items()):
        if name.endswith(old) and (other := name.removesuffix(old) + new) not in tensors:
            tensors[other] = tensors.pop(name)


def is_rotated(name: str) -> bool:
    """Whether the rows of the tensor `name` come out as elements of q or k."""
    return name.split(".")[-2] in ("attn_q", "attn_k")


def interleave(rows: Tensor, config: ModelConfig) -> Tensor:
    """From RoPE's pairs half a head apart to neighbouring pairs."""
    return _regroup(rows, config, (2, -1))


def deinterleave(rows: Tensor, config: ModelConfig) -> Tensor:
    return _regroup(rows, config, (-1, 2))


def _regroup(rows: Tensor, config: ModelConfig, grid: tuple[int, int]) -> Tensor:
    heads, dim = rows.unflatten(0, (-1, config.head_dim)), config.rope.dim
    result = heads.clone()
    result[:, :dim] = heads[:, :dim].unflatten(1, grid).transpose(1, 2).flatten(1, 2)
    return result.flatten(0, 1)
