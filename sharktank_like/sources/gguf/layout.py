"""Where GGUF's tensors differ from ours: the order of q's and k's rows, fused projections, and experts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...layers import Layer
from ...model.config import ModelConfig
from ...tensor_names import GATE_UP, QKV

#: The name of each fused tensor, and the linears whose rows it holds.
FUSED = {"attn_qkv": QKV, "ffn_up": GATE_UP}
#: llama.cpp accepts these fused tensors in any family that has their linears.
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
#: Maps the values of `pooling_type` to our modes.
POOLINGS: dict[int, Any] = {1: "mean", 2: "first", 3: "last"}
#: tank's own keys, for what llama.cpp's cannot hold: more than three EOS ids, a length that needs a window
#: which llama.cpp ignores, and the settings of an embedding model other than its pooling type.
EOS_IDS, CONTEXT_LENGTH, POOLING_JSON = "tank.eos_token_ids", "tank.context_length", "tank.pooling"


def own_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Returns the shapes that differ in GGUF: experts and taps are axes there, and one row is a vector."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in config.tensor_shapes().items():
        if experts := config.stacks.get(name.rpartition(".")[0]):
            shapes[name] = (experts, shape[0] // experts, *shape[1:])
        elif name.endswith("_inp_shexp.weight"):
            shapes[name] = shape[1:]
    return shapes | {
        name: axes for layer in config.network.each(Layer) for name, axes in layer.axes().items()
    }


def respell(tensors: dict[str, Any], endings: Mapping[str, str]) -> None:
    """Replaces the endings of names. If the new name is taken the old stays, and is reported as unused."""
    for name, (old, new) in itertools.product(list(tensors), endings.items()):
        if name.endswith(old) and (other := name.removesuffix(old) + new) not in tensors:
            tensors[other] = tensors.pop(name)


def is_rotated(name: str) -> bool:
    """Whether the rows of the tensor `name` come out as elements of q or k."""
    return name.split(".")[-2] in ("attn_q", "attn_k")


def interleave(rows: Tensor, config: ModelConfig) -> Tensor:
    """Reorders rows so that RoPE's pairs are neighbours, and not half a head apart."""
    return _regroup(rows, config, (2, -1))


def deinterleave(rows: Tensor, config: ModelConfig) -> Tensor:
    return _regroup(rows, config, (-1, 2))


def _regroup(rows: Tensor, config: ModelConfig, grid: tuple[int, int]) -> Tensor:
    heads, dim = rows.unflatten(0, (-1, config.head_dim)), config.rope.dim
    result = heads.clone()
    result[:, :dim] = heads[:, :dim].unflatten(1, grid).transpose(1, 2).flatten(1, 2)
    return result.flatten(0, 1)
