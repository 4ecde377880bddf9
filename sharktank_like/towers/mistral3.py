"""Mistral 3's tower, Pixtral: Llama's blocks with RoPE by row and column, and no table of positions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor

from .. import ops
from ..fields import Fields
from ..layers import Block, GatedMlp, ModelContext, Projection, Residual, RmsNorm, Step
from ..layers.rope import RopeConfig
from ..model.config import ModelConfig
from ..model.tower import ACTIVATIONS, TowerConfig, X, Y, linear
from . import kind
from .kind import Mmproj, Naming, Tensors, TowerKind


@dataclass(frozen=True)
class Pixtral(TowerConfig):
    theta: float = 10000.0
    #: The norm before the projector has the language model's epsilon.
    last_eps: float = 1e-5
    projector_activation: str = "gelu"
    projector_bias: bool = False
    has_fixed_size: ClassVar[bool] = False
    has_patch_bias: ClassVar[bool] = False

    @property
    def rope(self) -> ops.RopeTable:
        own = RopeConfig(self.theta, self.head_dim).table().frequencies
        return ops.RopeTable(own[::2] + own[1::2], axes=(Y,) * (len(own) // 2) + (X,) * (len(own) // 2))

    def position_vectors(self, model: ModelContext, coordinates: Tensor) -> None:
        return None

    def weights(self) -> dict[str, tuple[int, ...]]:
        return {}

    @property
    def first_norm(self) -> RmsNorm:
        return self.rms_norm("input_norm")

    @property
    def last_norm(self) -> RmsNorm:
        return RmsNorm("output_norm", self.hidden_size, self.last_eps)

    def block(self, layer: int) -> Block:
        mlp = GatedMlp(layer, self.hidden_size, self.intermediate_size, self.activation)
        return (
            Residual(self.rms_norm(f"blk.{layer}.attn_norm"), replace(self.attention(layer), biases=())),
            Residual(self.rms_norm(f"blk.{layer}.ffn_norm"), mlp),
        )

    def projector(self, level: int) -> tuple[Projection, ...]:
        size, bias = self.output_size, self.projector_bias
        return (
            linear("merger", self.merged_size, self.hidden_size, bias=False),
            linear("projector.up", self.hidden_size, size, bias, self.projector_activation),
            linear("projector.down", size, size, bias),
        )

    def project(self, model: ModelContext, step: Step, level: int, merged: Tensor) -> Tensor:
        for projection in self.projector(level):
            merged = projection(model, step, merged)
        return merged

    def faults(self, text: ModelConfig) -> Iterator[str]:
        yield from super().faults(text)
        if min(self.theta, self.last_eps) <= 0 or self.projector_activation not in ACTIVATIONS:
            yield "RoPE or its projector has settings that no model has"


def read_config(fields: Fields, text: ModelConfig) -> TowerConfig:
    defaults = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
    vision = fields.table("vision_config").with_defaults(
        defaults | {"num_attention_heads": 16, "patch_size": 16}
    )
    if fields.get("vision_feature_layer", tuple[int, ...], (-1,)) != (-1,):
        raise fields.error("vision_feature_layer", "must be -1")
    return Pixtral(
        "mistral3",
        **kind.read_shape(fields, vision, text, 10),
        norm_eps=1e-5,
        activation=kind.read_activation(vision, "hidden_act", "gelu"),
        merge=fields.get("spatial_merge_size", int, 2),
        theta=kind.read_theta(vision, 10000.0),
        last_eps=text.norm_eps,
        projector_activation=kind.read_activation(fields, "projector_hidden_act", "gelu"),
        projector_bias=fields.get("multimodal_projector_bias", bool, False),
    )


def read_mmproj(file: Mmproj) -> tuple[TowerConfig, dict[str, Any]]:
    # Here `use_gelu` stands for the exact one, which is all that the converter takes.
    config = Pixtral(
        "mistral3",
        **file.shared | {"activation": file.shared["activation"].removesuffix("_tanh")},
        merge=file.vision.get("spatial_merge_size", int),
        last_eps=file.text.norm_eps,
        projector_bias="mm.1.bias" in file.tensors,
    )
    return config, {"size": {"longest_edge": file.vision.get("image_size", int)}}


def _adapt(config: Pixtral, tensors: Tensors) -> Tensors:
    """The merger's columns go by element and then by patch, and ours the other way round."""
    size = config.hidden_size
    merger = kind.rearranged(
        tensors, "merger.weight", (size, config.merged_size), lambda w: w.view(size, size, -1).transpose(1, 2)
    )
    return kind.with_flat_patches(config, tensors) | merger


def _without_break(config: Pixtral, tensors: Tensors) -> Tensors:
    """The file repeats the embedding of the token that ends a row, which we take from the prompt."""
    return {name: tensor for name, tensor in tensors.items() if name != "v.token_embd.img_break"}


def _adapt_mmproj(config: Pixtral, tensors: Tensors) -> Tensors:
    return kind.with_heads_reordered(config, _adapt(config, tensors), (config.head_dim // 2, 2))


_BLOCK = {f"attn_{part}": f"attention.{part}_proj" for part in "qkv"} | {"attn_output": "attention.o_proj"}
_BLOCK |= {f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")}
_BLOCK |= {"attn_norm": "attention_norm", "ffn_norm": "ffn_norm"}
_NAMES = kind.in_blocks("vision_tower.transformer.layers", _BLOCK) | {
    "patch_embd": "vision_tower.patch_conv",
    "input_norm": "vision_tower.ln_pre",
    "output_norm": "multi_modal_projector.norm",
    "merger": "multi_modal_projector.patch_merger.merging_layer",
    "projector.up": "multi_modal_projector.linear_1",
    "projector.down": "multi_modal_projector.linear_2",
}
_MMPROJ = kind.MMPROJ_NAMES | {
    "input_norm": "v.pre_ln",
    "output_norm": "mm.input_norm",
    "merger": "mm.patch_merger",
    "projector.up": "mm.1",
    "projector.down": "mm.2",
}
KIND = TowerKind(
    Pixtral,
    ("mistral3",),
    ("vision_tower", "multi_modal_projector"),
    read_config,
    Naming(_NAMES, adapt=_adapt),
    "pixtral",
    read_mmproj,
    Naming(_MMPROJ, _without_break, _adapt_mmproj),
    token="[IMG]",
    families=("ministral3", "mistral", "llama"),
    colours=kind.CLIP,
)
