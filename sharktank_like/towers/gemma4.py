"""Gemma 4's tower: Gemma's own blocks, with a table of positions for each axis and RoPE by both."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..fields import Fields
from ..layers import Block, GatedMlp, ModelContext, Projection, Residual, RmsNorm, Step
from ..layers.base import PictureUse
from ..layers.patches import BOUNDS, ClippedMlp, PatchAttention
from ..layers.rope import RopeConfig
from ..model.config import ModelConfig
from ..model.tower import POSITIONS, TowerConfig, X, Y, linear
from . import kind
from .kind import Mmproj, Naming, Tensors, TowerKind

_STANDARD = "standard.bias", "standard.scale"


@dataclass(frozen=True)
class Gemma4(TowerConfig):
    kv_heads: int = 0
    theta: float = 100.0
    #: Whether each linear of a block has bounds for its input and its output.
    clipped: bool = False
    #: Whether the pooled patches are shifted and scaled.
    standardized: bool = False
    #: Whether a picture's tokens all see each other in the language model's windowed layers.
    two_way: bool = False
    has_fixed_size: ClassVar[bool] = False
    processor: ClassVar[str | None] = "gemma4"
    has_patch_bias: ClassVar[bool] = False

    @property
    def use(self) -> PictureUse:
        return PictureUse(two_way="windowed" if self.two_way else None)

    @property
    def rope(self) -> ops.RopeTable:
        own = RopeConfig(self.theta, self.head_dim // 2).table().frequencies
        return ops.RopeTable(own + own, axes=(X,) * len(own) + (Y,) * len(own))

    def with_token(self, token_id: int) -> TowerConfig:
        """A picture's rows get the per-layer embeddings of the padding token."""
        return replace(self, token_id=token_id)

    def normalized(self, colours: Tensor) -> Tensor:
        return 2 * super().normalized(colours) - 1

    def position_vectors(self, model: ModelContext, coordinates: Tensor) -> Tensor:
        table, rows = model.parameter(POSITIONS), (coordinates[:, X], self.positions + coordinates[:, Y])
        return F.embedding(rows[0], table).float() + F.embedding(rows[1], table).float()

    def weights(self) -> dict[str, tuple[int, ...]]:
        standard = dict.fromkeys(_STANDARD if self.standardized else (), (self.hidden_size,))
        return {POSITIONS: (2 * self.positions, self.hidden_size), **standard}

    @property
    def last_norm(self) -> None:
        return None

    def attention(self, layer: int) -> PatchAttention:
        norms = tuple(self.rms_norm(f"blk.{layer}.attn_{part}_norm", self.head_dim) for part in "qk")
        own = replace(super().attention(layer), kv_heads=self.kv_heads, scale=1.0, biases=())
        return replace(own, head_norms=norms, norms_values=True, clipped=self.clipped)

    def block(self, layer: int) -> Block:
        def norm(name: str) -> RmsNorm:
            return self.rms_norm(f"blk.{layer}.{name}_norm")

        cls = ClippedMlp if self.clipped else GatedMlp
        mlp = cls(layer, self.hidden_size, self.intermediate_size, self.activation)
        return (
            Residual(norm("attn"), self.attention(layer), norm("post_attention")),
            Residual(norm("ffn"), mlp, norm("post_ffw")),
        )

    def projector(self, level: int) -> tuple[Projection]:
        return (linear("projector", self.hidden_size, self.output_size, bias=False),)

    def pooled(self, merged: Tensor) -> Tensor:
        return merged.view(merged.shape[0], -1, self.hidden_size).float().mean(1) * self.hidden_size**0.5

    def project(self, model: ModelContext, step: Step, level: int, merged: Tensor) -> Tensor:
        x = self.pooled(merged)
        if self.standardized:
            bias, scale = (model.parameter(name).float() for name in _STANDARD)
            x = (x - bias) * scale
        x = x * torch.rsqrt((x * x).mean(1, keepdim=True) + self.norm_eps)
        return self.projector(level)[0](model, step, x.to(merged.dtype))

    def faults(self, text: ModelConfig) -> Iterator[str]:
        yield from super().faults(text)
        if self.kv_heads < 1 or self.heads % self.kv_heads or self.theta <= 0:
            yield f"{self.heads} heads must share {self.kv_heads} evenly, and RoPE needs a positive base"


def read_config(fields: Fields, text: ModelConfig) -> TowerConfig:
    defaults = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
    vision = fields.table("vision_config").with_defaults(
        defaults | {"num_attention_heads": 12, "patch_size": 16}
    )
    inner = fields.table("text_config")
    return Gemma4(
        "gemma4",
        **kind.read_shape(fields, vision, text, 258880)
        | {"head_dim": vision.get("head_dim", int, 64), "filler_id": inner.get("pad_token_id", int, 0)},
        norm_eps=vision.get("rms_norm_eps", float, 1e-6),
        activation=kind.read_activation(vision, "hidden_activation", "gelu_pytorch_tanh"),
        merge=vision.get("pooling_kernel_size", int, 3),
        positions=vision.get("position_embedding_size", int, 10240),
        kv_heads=vision.get("num_key_value_heads", int, 12),
        theta=kind.read_theta(vision, 100.0),
        clipped=vision.get("use_clipped_linears", bool, False),
        standardized=vision.get("standardize", bool, False),
        two_way=inner.values.get("use_bidirectional_attention") == "vision",
    )


def read_mmproj(file: Mmproj) -> tuple[TowerConfig, dict[str, Any]]:
    head_dim = file.size("v.blk.0.attn_q_norm.weight", 0)
    config = Gemma4(
        "gemma4",
        **dict[str, Any](file.shared, head_dim=head_dim, positions=file.size("v.position_embd.weight", 1)),
        merge=file.vision.get("projector.scale_factor", int, 3),
        kv_heads=file.size("v.blk.0.attn_k.weight", 0) // head_dim,
        clipped="v.blk.0.attn_q.input_min" in file.tensors,
        standardized="v.std_bias" in file.tensors,
        # No key says this. The published models attend both ways unless they have per-layer embeddings.
        two_way=not getattr(file.text, "layer_input_size", 0),
    )
    return config, {}


def _separate(config: Gemma4, tensors: Tensors) -> Tensors:
    return {
        name.replace(".linear.", "."): tensor
        if tensor.type.shape or not name.endswith(BOUNDS)
        else tensor.reshaped(1)
        for name, tensor in tensors.items()
    }


def with_one_table(config: Gemma4, tensors: Tensors) -> Tensors:
    """Puts the positions of the rows below those of the columns."""
    saved = (2, config.positions, config.hidden_size)
    return tensors | kind.rearranged(tensors, POSITIONS, saved, Tensor.contiguous, config.shapes[POSITIONS])


def _adapt(config: Gemma4, tensors: Tensors) -> Tensors:
    """Each half of a head turns by one axis, and pairs the halves of that half."""
    return kind.with_heads_reordered(config, with_one_table(config, tensors), (2, 2, config.head_dim // 4))


_BLOCK = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"} | {"attn_output": "self_attn.o_proj"}
_BLOCK |= {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")} | {
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_NAMES = kind.in_blocks("vision_tower.encoder.layers", _BLOCK) | {
    "patch_embd": "vision_tower.patch_embedder.input_proj",
    POSITIONS: "vision_tower.patch_embedder.position_embedding_table",
    "standard.bias": "vision_tower.std_bias",
    "standard.scale": "vision_tower.std_scale",
    "projector": "embed_vision.embedding_projection",
}
_NORMS = {"post_attention_norm": "attn_post_norm", "post_ffw_norm": "ffn_post_norm"}
_MMPROJ = kind.MMPROJ_NAMES | kind.in_blocks(
    "v.blk", _NORMS | {f"attn_{p}_norm": f"attn_{p}_norm" for p in "qk"}
)
_MMPROJ |= {
    "standard.bias": "v.std_bias",
    "standard.scale": "v.std_scale",
    "projector": "mm.input_projection",
}
KIND = TowerKind(
    Gemma4,
    ("gemma4",),
    ("vision_tower", "embed_vision"),
    read_config,
    Naming(_NAMES, _separate, _adapt),
    "gemma4v",
    read_mmproj,
    Naming(_MMPROJ, adapt=lambda config, tensors: _adapt(config, kind.with_flat_patches(config, tensors))),
    token="<|image|>",
    families=("gemma4_text",),
    colours=((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
    normalizes=False,
)
