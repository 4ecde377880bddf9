"""Matches the tensors of a PEFT or torchtune adapter to a model's linears."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import SourceError
from .files import IMAGE_MODULES, MERGE_ELSEWHERE, adapter_files, read_settings, read_tensors

Matrix = NDArray[np.float32]
_LOG = logging.getLogger(__name__)

#: Our linears for each module of a block. A fused module's outputs are theirs, in this order.
_PEFT = {
    "self_attn.q_proj": ("attn_q",),
    "self_attn.k_proj": ("attn_k",),
    "self_attn.v_proj": ("attn_v",),
    "self_attn.qkv_proj": ("attn_q", "attn_k", "attn_v"),
    "self_attn.o_proj": ("attn_output",),
    "self_attn.q_a_proj": ("attn_q_a",),
    "self_attn.q_b_proj": ("attn_q_b",),
    "self_attn.kv_a_proj_with_mqa": ("attn_kv_a_mqa",),
    "linear_attn.in_proj_qkv": ("attn_qkv",),
    "linear_attn.in_proj_z": ("attn_gate",),
    "linear_attn.in_proj_b": ("ssm_beta",),
    "linear_attn.in_proj_a": ("ssm_alpha",),
    "linear_attn.out_proj": ("ssm_out",),
    "per_layer_input_gate": ("inp_gate",),
    "per_layer_projection": ("proj",),
    "mlp.gate_proj": ("ffn_gate",),
    "mlp.up_proj": ("ffn_up",),
    "mlp.gate_up_proj": ("ffn_gate", "ffn_up"),
    "mlp.down_proj": ("ffn_down",),
}
_TORCHTUNE = {
    "attn.q_proj": ("attn_q",),
    "attn.k_proj": ("attn_k",),
    "attn.v_proj": ("attn_v",),
    "attn.output_proj": ("attn_output",),
    "mlp.w1": ("ffn_gate",),
    "mlp.w3": ("ffn_up",),
    "mlp.w2": ("ffn_down",),
}
#: The modules whose outputs torchtune orders for RoPE on neighbouring pairs, and the families where it does.
_INTERLEAVED, _INTERLEAVING_FAMILIES = ("attn.q_proj", "attn.k_proj"), ("llama", "mistral")
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight", re.IGNORECASE)
_MODULE = re.compile(r"(?:(?:model|language_model)\.)*(?:layers\.(\d+)\.(.+)|lm_head|output)")
_SPARSE = re.compile(r"\.(experts|block_sparse_moe|router|gate|shared_mlp|shared_expert\w*)(\.|$)")
#: Whenever it adapts the head, PEFT also saves a copy of the frozen one.
_FROZEN_HEAD = "lm_head.base_layer.weight"
#: What a tensor that is not a factor of a linear is, by a part of its name.
_OTHER_TENSORS = {
    "magnitude": "a DoRA magnitude",
    "embed": "a change to the embedding",
    ".bias": "a trained bias",
}


@dataclass(frozen=True)
class Base:
    """What an adapter has to fit."""

    architecture: str
    head_dim: int
    #: The outputs and inputs of each linear, by a name such as "blk.0.attn_q" or "output".
    linears: Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class Factors:
    """A linear's weight changes by `b @ a`."""

    #: `[rank, inputs]`.
    a: Matrix
    #: `[outputs, rank]`, with the adapter's scale folded in.
    b: Matrix


def read_adapter(adapter: str | os.PathLike[str], base: Base) -> dict[str, Factors]:
    """The factors of each linear that the adapter changes. A tensor that fits none is an error."""
    config, path = adapter_files(adapter)
    settings, factors = read_settings(config), {}
    for module, pair in _pairs(path, base).items():
        names, rank = _linears(path, module, base), settings.rank(module)
        heights, inputs = [base.linears[name][0] for name in names], base.linears[names[0]][1]
        for side, shape in (("A", (rank, inputs)), ("B", (sum(heights), rank))):
            if side not in pair:
                raise SourceError(f"{path} lacks lora_{side} of {module}. Save the adapter again.")
            _check_shape(path, f"{module}.lora_{side}", pair[side], shape, f"rank {rank} on this model")
        a, b = pair["A"], pair["B"] * np.float32(settings.scale(module))
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise SourceError(f"{path}: {module} holds NaN or infinity, so the adapter is damaged.")
        if module.split(".", 2)[-1] in _INTERLEAVED:
            b = _pairs_to_halves(path, b, base)
        for name, part in zip(names, np.split(b, np.cumsum(heights)[:-1]), strict=True):
            if name in factors:
                raise SourceError(f"{path} adapts {name} twice, once as {module}.")
            factors[name] = Factors(a, part)
    if not factors:
        raise SourceError(f"{path} holds no LoRA weights for the language model, so it would change nothing.")
    return factors


def _pairs(path: Path, base: Base) -> dict[str, dict[str, Matrix]]:
    """The tensors "A" and "B" of each module."""
    pairs: dict[str, dict[str, Matrix]] = {}
    tensors = read_tensors(path)
    images = {key for key in tensors if base.architecture == "gemma3_text" and IMAGE_MODULES.search(key)}
    if images:
        _LOG.warning(
            "%s also adapts the part of the model that reads images, which tank does not run. It leaves out "
            "the %d tensors of vision_tower and multi_modal_projector; they have no effect on text.",
            *(path, len(images)),
        )
    for key, tensor in tensors.items():
        if key in images:
            continue
        name = key.removeprefix("base_model.model.")
        if name == _FROZEN_HEAD:
            _check_shape(path, key, tensor, base.linears["output"], "this model")
        elif match := _FACTOR.fullmatch(name):
            if pairs.setdefault(match[1], {}).setdefault(match[2].upper(), tensor) is not tensor:
                raise SourceError(f"{path} holds {key} twice, under two spellings.")
        else:
            what = next((what for part, what in _OTHER_TENSORS.items() if part in name), "a whole weight")
            raise SourceError(f"{path}: {key} is {what}, and tank adapts only linears. {MERGE_ELSEWHERE}")
    return pairs


def _linears(path: Path, module: str, base: Base) -> list[str]:
    names = []
    if _SPARSE.search(module):
        raise SourceError(
            f"{path}: {module} belongs to a router or its experts, which tank does not adapt. "
            + MERGE_ELSEWHERE
        )
    if module.endswith(".kv_b_proj"):
        raise SourceError(
            f"{path}: {module} is applied within attention, which tank does not adapt. {MERGE_ELSEWHERE}"
        )
    if match := _MODULE.fullmatch(module):
        members = (_PEFT | _TORCHTUNE).get(match[2], ())
        names = [f"blk.{match[1]}.{member}" for member in members] if match[1] else ["output"]
    if not names or not all(name in base.linears for name in names):
        raise SourceError(
            f"{path}: {module} matches no linear of this model. Check the adapter's base model."
        )
    return names


def _check_shape(path: Path, name: str, tensor: Matrix, shape: tuple[int, int], reason: str) -> None:
    if tensor.shape != shape:
        raise SourceError(
            f"{path}: {name} has the shape {list(tensor.shape)}, but {reason} calls for {list(shape)}. "
            "Check the adapter's base model and its config."
        )


def _pairs_to_halves(path: Path, b: Matrix, base: Base) -> Matrix:
    if base.architecture not in _INTERLEAVING_FAMILIES:
        raise SourceError(
            f"{path} has torchtune's names, whose order of q and k tank knows only for "
            f"{' and '.join(_INTERLEAVING_FAMILIES)}. Use the copy that torchtune saves in PEFT's format."
        )
    return b.reshape(-1, base.head_dim // 2, 2, b.shape[1]).swapaxes(1, 2).reshape(b.shape)
