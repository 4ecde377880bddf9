"""Qwen3-Next: Qwen3.5-MoE, but its delta nets' linears are fused, with the rows of each key head together."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from ..fields import Fields
from ..model.config import ModelConfig
from ..tensors import LazyTensor, TensorType
from . import qwen3_5
from .qwen3_5.blocks import Qwen35
from .settings import require
from .tensor_names import Tensors, join_fused, split_fused

#: Each fused module of a checkpoint and of a GGUF file, with the linears that it holds.
_FUSED = {"in_proj_qkvz": ("in_proj_qkv", "in_proj_z"), "in_proj_ba": ("in_proj_b", "in_proj_a")}
_FUSED_IN_GGUF = {"ssm_in": ("attn_qkv", "attn_gate"), "ssm_ba": ("ssm_beta", "ssm_alpha")}


def read_config(fields: Fields) -> ModelConfig:
    require(fields, {"norm_topk_prob": True, "decoder_sparse_step": 1})
    if fields.get("mlp_only_layers", tuple[int, ...], ()):
        raise fields.error("mlp_only_layers", "must be empty")
    experts = {"num_experts_per_tok": 10} | ({} if "num_local_experts" in fields else {"num_experts": 512})
    return replace(qwen3_5.SPARSE.read_config(fields.with_defaults(experts)), architecture="qwen3_next")


def _runs(config: Qwen35) -> tuple[list[int], list[int]]:
    """The rows that one key head has of q, k, v and z, and of b and a."""
    group = config.value_heads // config.key_heads
    return [config.key_dim] * 2 + [group * config.value_dim] * 2, [group] * 2


def _sorted(rows: Tensor, heads: int, runs: list[int]) -> Tensor:
    """Puts all heads' first runs first, and so on."""
    return torch.cat([run.flatten(0, 1) for run in rows.unflatten(0, (heads, -1)).split(runs, 1)])


def _unfused(config: Qwen35, tensors: Tensors, fused: dict[str, tuple[str, str]]) -> Tensors:
    heads, tensors = config.key_heads, dict(tensors)
    for (module, members), runs in zip(fused.items(), _runs(config), strict=True):
        for name in [name for name in tensors if f".{module}." in name]:
            # One scale for all rows needs no order, and block scales have a row for each block.
            if (rows := (*tensors[name].type.shape, 1)[0]) > 1:
                if any(run * rows % (heads * sum(runs)) for run in runs):
                    raise SourceError(
                        f"{name} is {tensors[name].type}, which cannot be split among {heads} heads."
                    )
                own = [run * rows // (heads * sum(runs)) for run in runs]
                tensors[name] = tensors[name].shuffled(functools.partial(_sorted, heads=heads, runs=own))
        sizes = heads * sum(runs[:-1]), heads * runs[-1]
        tensors = split_fused(tensors, {module: dict(zip(members, sizes, strict=True))})
    return tensors


def adapt(config: Qwen35, tensors: Tensors) -> Tensors:
    return qwen3_5.SPARSE.adapt(config, _unfused(config, tensors, _FUSED))


def _restore(config: Qwen35, tensors: Tensors) -> Tensors:
    def by_head(rows: Tensor, runs: list[int]) -> Tensor:
        """Undoes `_sorted`."""
        parts = rows.split([config.key_heads * run for run in runs])
        return torch.cat([part.unflatten(0, (config.key_heads, -1)) for part in parts], 1).flatten(0, 1)

    tensors = join_fused(qwen3_5.SPARSE.folder.restore(config, tensors), _FUSED)
    for module, runs in zip(_FUSED, _runs(config), strict=True):
        tensors |= {
            n: t.map(functools.partial(by_head, runs=runs)) for n, t in tensors.items() if f".{module}." in n
        }
    return tensors


def _by_head(parts: list[LazyTensor], heads: int) -> LazyTensor:
    kind = TensorType(
        (sum(part.type.shape[0] for part in parts), parts[0].type.shape[1]), parts[0].type.dtype
    )
    return LazyTensor(
        kind, lambda: torch.cat([p.load().unflatten(0, (heads, -1)) for p in parts], 1).flatten(0, 1)
    )


def _write_gguf(config: Qwen35, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    tensors = dict(tensors)
    for layer in config.recurrent_layers:
        parts = [tensors.pop(f"blk.{layer}.{name}.weight") for name in _FUSED_IN_GGUF["ssm_ba"]]
        tensors[f"blk.{layer}.ssm_ba.weight"] = _by_head(parts, config.key_heads)
    return qwen3_5.gguf.layer_keys(config), tensors


_GGUF = replace(
    qwen3_5.gguf.SPARSE_STYLE,
    architecture="qwen3next",
    read=qwen3_5.gguf.read_layers,
    write=_write_gguf,
    join=functools.partial(_unfused, fused=_FUSED_IN_GGUF),
)
_FOLDER = replace(qwen3_5.SPARSE.folder, restore=_restore)
FAMILY = replace(
    qwen3_5.SPARSE,
    model_class="Qwen3NextForCausalLM",
    read_config=read_config,
    adapt=adapt,
    gguf=_GGUF,
    folder=_FOLDER,
)
