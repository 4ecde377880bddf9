"""The tower of Gemma 4 12B, which has no blocks: one matrix embeds all pixels of a token's square."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor

from ..fields import Fields
from ..layers import Layer, ModelContext, Step
from ..layers.norms import LayerNorm
from ..model.config import ModelConfig
from ..model.tower import POSITIONS, TowerConfig
from . import gemma4, kind
from .kind import Mmproj, Naming, Tensors

#: The sizes of the blocks that it lacks are the least that are valid.
_NO_BLOCKS: dict[str, Any] = {"layers": 0, "intermediate_size": 1, "heads": 1, "kv_heads": 1, "head_dim": 4}
_NO_BLOCKS |= {"activation": "gelu_tanh", "merge": 1}
_LAYER_NORM_EPS = 1e-5


@dataclass(frozen=True)
class Gemma4Unified(gemma4.Gemma4):
    has_patch_bias: ClassVar[bool] = True

    @property
    def patch_norms(self) -> list[LayerNorm]:
        """They come before the matrix, after it, and after the positions are added."""
        sizes = self.patch_embedding.inputs, self.hidden_size, self.hidden_size
        return [LayerNorm(f"patch_norm.{i}", size, _LAYER_NORM_EPS) for i, size in enumerate(sizes, 1)]

    def children(self) -> tuple[Layer | None, ...]:
        return *self.patch_norms, *super().children()

    def normalized(self, colours: Tensor) -> Tensor:
        return TowerConfig.normalized(self, colours)

    def embed(self, model: ModelContext, step: Step, values: Tensor, positions: Tensor | None) -> Tensor:
        first, second, third = self.patch_norms
        assert positions is not None
        return third(
            model, second(model, self.patch_embedding(model, step, first(model, values))) + positions
        )

    def pooled(self, merged: Tensor) -> Tensor:
        return merged.float()


def read_config(fields: Fields, text: ModelConfig) -> TowerConfig:
    vision, inner = fields.table("vision_config"), fields.table("text_config")
    two_way = inner.values.get("use_bidirectional_attention", "vision") == "vision"
    return Gemma4Unified(
        "gemma4_unified",
        **_NO_BLOCKS,
        hidden_size=vision.get("mm_embed_dim", int, 3840),
        norm_eps=vision.get("rms_norm_eps", float, 1e-6),
        patch_size=vision.get("patch_size", int, 16) * vision.get("pooling_kernel_size", int, 3),
        output_size=text.hidden_size,
        token_id=fields.get("image_token_id", int, 258880),
        filler_id=0,
        positions=vision.get("mm_posemb_size", int, 1120),
        two_way=two_way and "use_bidirectional_attention" not in inner.nulls,
    )


def read_mmproj(file: Mmproj) -> tuple[TowerConfig, dict[str, Any]]:
    sizes: dict[str, Any] = {
        "patch_size": math.isqrt(file.size("v.patch_embd.weight", 1) // 3),
        "positions": file.size("v.position_embd.weight", 1),
    }
    return Gemma4Unified("gemma4_unified", **file.shared | _NO_BLOCKS | sizes, two_way=True), {}


def _adapt(config: Gemma4Unified, tensors: Tensors) -> Tensors:
    saved, shape = (config.positions, 2, config.hidden_size), config.shapes[POSITIONS]
    return tensors | kind.rearranged(tensors, POSITIONS, saved, lambda table: table.transpose(0, 1), shape)


def _adapt_mmproj(config: Gemma4Unified, tensors: Tensors) -> Tensors:
    """llama.cpp has a patch's values by colour first."""
    result = gemma4.with_one_table(config, tensors)
    for name in (kind.PATCHES, "patch_norm.1.weight", "patch_norm.1.bias"):
        result |= kind.rearranged(tensors, name, config.shapes[name], lambda w: w.unflatten(-1, (3, -1)).mT)
    return result


_NAMES = {
    "patch_embd": "vision_embedder.patch_dense",
    "patch_norm.1": "vision_embedder.patch_ln1",
    "patch_norm.2": "vision_embedder.patch_ln2",
    "patch_norm.3": "vision_embedder.pos_norm",
    POSITIONS: "vision_embedder.pos_embedding",
    "projector": "embed_vision.embedding_projection",
}
KIND = replace(
    gemma4.KIND,
    config_class=Gemma4Unified,
    model_types=("gemma4_unified",),
    modules=("vision_embedder", "embed_vision"),
    read_config=read_config,
    checkpoint=Naming(_NAMES, adapt=_adapt),
    projector="gemma4uv",
    read_mmproj=read_mmproj,
    mmproj=Naming({**gemma4.KIND.mmproj.names, "patch_norm.{}": "v.patch_norm.{}"}, adapt=_adapt_mmproj),
)
