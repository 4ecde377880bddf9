"""Gemma 3's tower: SigLIP, and the mean of each token's patches. A picture's tokens all see each other."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..fields import Fields
from ..layers import ModelContext, Projection, RmsNorm, Step
from ..layers.base import PictureUse
from ..model.config import ModelConfig
from ..model.tower import TowerConfig, linear
from . import siglip
from .kind import MMPROJ_NAMES, Mmproj, Naming, Tensors, TowerKind, rearranged, with_flat_patches

_NORM = "projector_norm.weight"


@dataclass(frozen=True)
class Gemma3(TowerConfig):
    @property
    def use(self) -> PictureUse:
        return PictureUse(two_way="all")

    def projector(self, level: int) -> tuple[RmsNorm, Projection]:
        return self.rms_norm("projector_norm"), linear("projector", self.hidden_size, self.output_size, False)

    def project(self, model: ModelContext, step: Step, level: int, merged: Tensor) -> Tensor:
        norm, projection = self.projector(level)
        pooled = merged.view(merged.shape[0], -1, self.hidden_size).float().mean(1)
        return projection(model, step, pooled.to(merged.dtype), norm)


def read_config(fields: Fields, text: ModelConfig) -> TowerConfig:
    shape = siglip.read_shape(fields, text, 262144, hidden_size=768, num_attention_heads=12, patch_size=16)
    side = math.isqrt(max(fields.get("mm_tokens_per_image", int, 256), 1))
    return Gemma3("gemma3", **shape, merge=shape["positions"] // side)


def read_mmproj(file: Mmproj) -> tuple[TowerConfig, dict[str, Any]]:
    return Gemma3("gemma3", **file.shared, merge=file.vision.get("projector.scale_factor", int, 4)), {}


def _separate(config: Gemma3, tensors: Tensors) -> Tensors:
    """Earlier releases of transformers have one more level of names. Gemma never calls SigLIP's head."""
    renamed = {name.replace(".vision_model.", "."): tensor for name, tensor in tensors.items()}
    return {name: tensor for name, tensor in renamed.items() if not name.startswith("vision_tower.head.")}


def _transposed(config: Gemma3, tensors: Tensors) -> Tensors:
    saved = config.hidden_size, config.output_size
    projector = rearranged(tensors, "projector.weight", saved, Tensor.t, saved[::-1])
    return with_flat_patches(config, tensors) | projector


def _adapt(config: Gemma3, tensors: Tensors) -> Tensors:
    """The norm multiplies by one plus its weight."""
    return _transposed(config, tensors) | {_NORM: tensors[_NORM].map(lambda w: w.float() + 1, "f32")}


_NAMES = siglip.names("vision_tower") | {
    "projector_norm": "multi_modal_projector.mm_soft_emb_norm",
    "projector.weight": "multi_modal_projector.mm_input_projection_weight",
}
_MMPROJ = MMPROJ_NAMES | {"projector_norm": "mm.soft_emb_norm", "projector": "mm.input_projection"}
KIND = TowerKind(
    Gemma3,
    ("gemma3",),
    ("vision_tower", "multi_modal_projector"),
    read_config,
    Naming(_NAMES, _separate, _adapt),
    "gemma3",
    read_mmproj,
    Naming(_MMPROJ, adapt=_transposed),
    token="<image_soft_token>",
    families=("gemma3_text",),
)
