"""The tower of Idefics 3 and SmolVLM: SigLIP, and one matrix on each token's patches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..fields import Fields
from ..layers import ModelContext, Projection, Step
from ..model.config import ModelConfig
from ..model.tower import TowerConfig, linear
from . import siglip
from .kind import MMPROJ_NAMES, Mmproj, Naming, TowerKind, with_flat_patches


@dataclass(frozen=True)
class Idefics3(TowerConfig):
    def projector(self, level: int) -> tuple[Projection]:
        return (linear("projector", self.merged_size, self.output_size, bias=False),)

    def project(self, model: ModelContext, step: Step, level: int, merged: Tensor) -> Tensor:
        return self.projector(level)[0](model, step, merged)


def read_config(fields: Fields, text: ModelConfig) -> TowerConfig:
    shape = siglip.read_shape(fields, text, 128257, hidden_size=1152, num_attention_heads=16, patch_size=32)
    return Idefics3("idefics3", **shape, merge=fields.get("scale_factor", int, 2))


def read_mmproj(file: Mmproj) -> tuple[TowerConfig, dict[str, Any]]:
    config = Idefics3("idefics3", **file.shared, merge=file.vision.get("projector.scale_factor", int))
    side = config.positions * config.patch_size
    # The first files of this kind lack the size, and llama.cpp gives the tower the whole picture.
    longest = file.vision.get("preproc_image_size", int, side)
    return config, {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": side}}


_NAMES = siglip.names("vision_model") | {"projector": "connector.modality_projection.proj"}
KIND = TowerKind(
    Idefics3,
    ("idefics3", "smolvlm"),
    ("vision_model", "connector"),
    read_config,
    Naming(_NAMES, adapt=with_flat_patches),
    "idefics3",
    read_mmproj,
    Naming(MMPROJ_NAMES | {"projector": "mm.model.fc"}, adapt=with_flat_patches),
    token="<image>",
    families=("llama",),
)
