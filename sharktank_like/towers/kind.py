"""What a kind of tower declares, so that it can be read from a checkpoint and from llama.cpp's mmproj."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tank_runtime.errors import SourceError

from ..fields import Fields
from ..model.config import ModelConfig
from ..model.tower import TowerConfig
from ..tensors import LazyTensor, TensorType

Tensors = dict[str, LazyTensor]
Colours = tuple[float, float, float]
PATCHES = "patch_embd.weight"
#: The means and deviations of CLIP's training set.
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "silu": "silu"}


class Mmproj(NamedTuple):
    """An mmproj file, and the language model that it is for."""

    #: The keys under "clip.vision.".
    vision: Fields
    tensors: Tensors
    text: ModelConfig
    #: The language model's keys, without its architecture.
    text_settings: Fields
    #: The fields of `TowerConfig` that every file gives in the same way.
    shared: dict[str, Any]

    def size(self, name: str, axis: int) -> int:
        """For a setting that no key has. It is 1 for a tensor without the axis, whose check then fails."""
        return (*(self.tensors[name].type.shape if name in self.tensors else ()), 1, 1)[axis]


class Naming(NamedTuple):
    #: The source's name for each of our modules or tensors. `{}` stands for a number.
    names: Mapping[str, str]
    #: Splits or drops the source's tensors until they match `names`.
    separate: Callable[[Any, Tensors], Tensors] = lambda config, tensors: tensors
    #: Rearranges the tensors, which now have our names.
    adapt: Callable[[Any, Tensors], Tensors] = lambda config, tensors: tensors


@dataclass(frozen=True)
class TowerKind:
    config_class: type[TowerConfig]
    #: The values of `model_type` whose checkpoints have this tower.
    model_types: tuple[str, ...]
    #: A checkpoint's tensors in these modules are the tower's.
    modules: tuple[str, ...]
    #: Takes the whole config.json, and the language model's config. `mean` and `std` are filled in later.
    read_config: Callable[[Fields, ModelConfig], TowerConfig]
    checkpoint: Naming
    #: The mmproj's `projector_type`.
    projector: str
    #: Returns the config, and the settings of the image processor that the file has.
    read_mmproj: Callable[[Mmproj], tuple[TowerConfig, dict[str, Any]]]
    mmproj: Naming
    #: The text of `token_id`, which an mmproj does not name.
    token: str
    #: The families of the language models that an mmproj can be for.
    families: tuple[str, ...]
    #: The mean and the deviation of an image processor that gives none.
    colours: tuple[Colours, Colours] = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
    #: Whether an image processor that does not say applies them.
    normalizes: bool = True


def in_blocks(layer: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"blk.{{}}.{ours}": f"{layer}.{{}}.{theirs}" for ours, theirs in names.items()}


MMPROJ_NAMES = {"patch_embd": "v.patch_embd", "position_embd": "v.position_embd", "output_norm": "v.post_ln"}
MMPROJ_NAMES |= in_blocks(
    "v.blk",
    {name: name for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up", "ffn_down")}
    | {"attn_norm": "ln1", "attn_output": "attn_out", "ffn_norm": "ln2"},
)


def read_activation(fields: Fields, key: str, default: str) -> str:
    if (name := fields.get(key, str, default)) not in _ACTIVATIONS:
        raise fields.error(key, f"is {name!r:.60}. Supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_theta(vision: Fields, default: float) -> float:
    table = vision.table("rope_parameters")
    if table.get("rope_type", str, "axial") not in ("axial", "default"):
        raise table.error("rope_type", "must be axial")
    return table.get("rope_theta", float, vision.get("rope_theta", float, default))


def read_shape(fields: Fields, vision: Fields, text: ModelConfig, token_id: int) -> dict[str, Any]:
    """The fields of `TowerConfig` that most configs spell alike. `token_id` is transformers' default."""
    hidden, heads = vision.get("hidden_size", int), vision.get("num_attention_heads", int)
    token_id = fields.get("image_token_id", int, fields.get("image_token_index", int, token_id))
    return {
        "hidden_size": hidden,
        "intermediate_size": vision.get("intermediate_size", int),
        "layers": vision.get("num_hidden_layers", int),
        "heads": heads,
        "head_dim": hidden // max(heads, 1),
        "patch_size": vision.get("patch_size", int),
        "output_size": text.hidden_size,
        "token_id": token_id,
        "filler_id": token_id if token_id < text.vocab_size else 0,
    }


def rearranged(
    tensors: Tensors,
    name: str,
    saved: tuple[int, ...],
    change: Callable[[Tensor], Tensor],
    shape: tuple[int, ...] | None = None,
) -> Tensors:
    """Returns the tensor `name`, if it is there, after `change`. That turns `saved` into `shape`."""
    if (tensor := tensors.get(name)) is None:
        return {}
    if tensor.type.shape != saved:
        raise SourceError(f"The tower's {name} is {tensor.type}, but its config calls for {list(saved)}.")
    kind = TensorType(shape or saved, tensor.type.dtype)
    return {name: LazyTensor(kind, lambda: change(tensor.load()).reshape(kind.shape).contiguous())}


def with_flat_patches(config: TowerConfig, tensors: Tensors) -> Tensors:
    """Turns the convolution that embeds patches into a matrix, whose columns go by row, column and colour."""
    saved = (config.hidden_size, 3, config.patch_size, config.patch_size)
    flat = (saved[0], math.prod(saved[1:]))
    return tensors | rearranged(tensors, PATCHES, saved, lambda weight: weight.permute(0, 2, 3, 1), flat)


def with_heads_reordered(config: TowerConfig, tensors: Tensors, grid: tuple[int, ...]) -> Tensors:
    """Views each head of q and k as `grid` and swaps its first two axes, so RoPE's pairs are as ours."""

    def reorder(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, *grid)).transpose(1, 2)

    result = dict(tensors)
    for name, shape in config.shapes.items():
        if name.endswith(("attn_q.weight", "attn_k.weight", "attn_q_norm.weight", "attn_k_norm.weight")):
            result |= rearranged(tensors, name, shape, reorder)
    return result
