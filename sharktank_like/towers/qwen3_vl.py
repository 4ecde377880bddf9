"""The tower of Qwen3-VL and Qwen3.5. Its table of positions is stretched to a picture of any shape."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..fields import Fields
from ..layers import Layer, ModelContext, Step
from ..layers.base import PictureUse
from ..layers.rope import RopeConfig
from ..model.config import ModelConfig
from ..model.tower import HEIGHT, POSITIONS, WIDTH, TowerConfig, X, Y, linear
from ..tensors import LazyTensor, TensorType
from . import kind
from .kind import Mmproj, Naming, Tensors, TowerKind

#: transformers fixes this for the tower. llama.cpp's converter writes the language model's in its place.
_EPS = 1e-6


@dataclass(frozen=True)
class Qwen3Vl(TowerConfig):
    theta: float = 10000.0
    #: The language model's RoPE gives this many pairs to time, to height and to width.
    sections: tuple[int, ...] = ()
    deep_layers: tuple[int, ...] = ()
    has_fixed_size: ClassVar[bool] = False

    @property
    def use(self) -> PictureUse:
        return PictureUse(1 + len(self.deep_layers), self.sections)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.deep_layers

    @property
    def rope(self) -> ops.RopeTable:
        own = RopeConfig(self.theta, self.head_dim // 2).table().frequencies
        return ops.RopeTable(own + own, axes=(Y,) * len(own) + (X,) * len(own))

    def position_vectors(self, model: ModelContext, coordinates: Tensor) -> Tensor:
        """Interpolates between the four nearest, with the corners of the picture on those of the table."""

        def neighbours(axis: int, size: int) -> list[tuple[Tensor, Tensor]]:
            last = self.positions - 1
            exact = coordinates[:, axis].float() * last / (coordinates[:, size] - 1).clamp(min=1).float()
            below = exact.floor()
            return [(below.int(), 1 - (exact - below)), ((below.int() + 1).clamp(max=last), exact - below)]

        table, columns = model.parameter(POSITIONS), neighbours(X, WIDTH)
        first, *others = (
            F.embedding(y * self.positions + x, table).float() * (y_share * x_share)[:, None]
            for y, y_share in neighbours(Y, HEIGHT)
            for x, x_share in columns
        )
        return sum(others, first)

    def projector(self, level: int) -> tuple[Layer, ...]:
        name = f"deep.{self.deep_layers[level - 1]}" if level else "projector"
        up = linear(f"{name}.up", self.merged_size, self.merged_size, True, "gelu")
        down = linear(f"{name}.down", self.merged_size, self.output_size, True)
        return (self.layer_norm(f"{name}.norm", self.merged_size), up, down) if level else (up, down)

    def project(self, model: ModelContext, step: Step, level: int, merged: Tensor) -> Tensor:
        layers: Any = self.projector(level)
        *norm, up, down = layers
        return down(model, step, up(model, step, norm[0](model, merged) if norm else merged))

    def faults(self, text: ModelConfig) -> Iterator[str]:
        yield from super().faults(text)
        if len(self.sections) != 3 or min(self.sections) < 0 or self.theta <= 0:
            yield "RoPE needs three sections and a positive base"


def read_config(fields: Fields, text: ModelConfig) -> TowerConfig:
    is_3_5 = text.architecture.startswith("qwen3_5")
    defaults = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    vision, inner = fields.table("vision_config").with_defaults(defaults), fields.table("text_config")
    counts = {"num_hidden_layers": vision.get("depth", int, 27)}
    counts["num_attention_heads"] = vision.get("num_heads", int, 16)
    rope = inner.table("rope_parameters").with_defaults(inner.table("rope_scaling").values)
    deep = () if is_3_5 else vision.get("deepstack_visual_indexes", tuple[int, ...], (8, 16, 24))
    if list(deep) != sorted(set(deep)):
        raise vision.error("deepstack_visual_indexes", "must rise")
    return Qwen3Vl(
        "qwen3_vl",
        **kind.read_shape(fields, vision.with_values(counts), text, 248056 if is_3_5 else 151655)
        | {"output_size": vision.get("out_hidden_size", int, 3584)},
        norm_eps=_EPS,
        activation=kind.read_activation(vision, "hidden_act", "gelu_pytorch_tanh"),
        merge=vision.get("spatial_merge_size", int, 2),
        positions=math.isqrt(max(vision.get("num_position_embeddings", int, 2304), 0)),
        theta=kind.read_theta(vision, 10000.0),
        sections=rope.get("mrope_section", tuple[int, ...], (11, 11, 10) if is_3_5 else (24, 20, 20)),
        deep_layers=deep,
    )


def read_mmproj(file: Mmproj) -> tuple[TowerConfig, dict[str, Any]]:
    marks = file.vision.get("is_deepstack_layers", tuple[bool, ...], ())
    if sum(marks) != file.text_settings.get("n_deepstack_layers", int, 0):
        raise file.text_settings.error("n_deepstack_layers", f"differs from the {sum(marks)} of its tower")
    config = Qwen3Vl(
        "qwen3_vl",
        **dict[str, Any](file.shared, norm_eps=_EPS),
        merge=file.vision.get("spatial_merge_size", int, 2),
        sections=file.text_settings.get("rope.dimension_sections", tuple[int, ...])[:3],
        deep_layers=tuple(layer for layer, mark in enumerate(marks) if mark),
    )
    # A file without limits gets those that every published checkpoint has.
    least, most = (
        file.vision.get("image_min_pixels", int, 2**16),
        file.vision.get("image_max_pixels", int, 2**24),
    )
    return config, {"size": {"shortest_edge": least, "longest_edge": most}}


def _with_qkv_apart(tensors: Tensors, fused: str) -> Tensors:
    result: Tensors = {}
    for name, tensor in tensors.items():
        if f"{fused}." in name and tensor.type.shape and tensor.type.shape[0] % 3 == 0:
            rows = tensor.type.shape[0] // 3
            names = (name.replace(f"{fused}.", f"{fused[:-3]}{part}.") for part in "qkv")
            result |= {each: tensor.rows(i * rows, rows) for i, each in enumerate(names)}
        else:
            result[name] = tensor
    return result


def _separate(config: Qwen3Vl, tensors: Tensors) -> Tensors:
    """A picture is a video of equal frames, so their weights add up. The sum stays in f32, which is exact."""
    tensors, name = _with_qkv_apart(tensors, ".qkv"), "visual.patch_embed.proj.weight"
    if (video := tensors.get(name)) and len(shape := video.type.shape) == 5 and shape[2]:
        frame = TensorType(shape[:2] + shape[3:], "f32")
        tensors[name] = LazyTensor(frame, lambda: video.load().float().sum(2))
    # A checkpoint counts the deep mergers, and we name each after its block.
    for index, layer in enumerate(config.deep_layers):
        old, new = f"visual.deepstack_merger_list.{index}.", f"visual.deep.{layer}."
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    return tensors


def _separate_mmproj(config: Qwen3Vl, tensors: Tensors) -> Tensors:
    tensors, name = _with_qkv_apart(tensors, ".attn_qkv"), "v.patch_embd.weight"
    first, second = tensors.get(name), tensors.get(f"{name}.1")
    if first and second and first.type == second.type:
        del tensors[f"{name}.1"]
        tensors[name] = first.map(lambda weight: weight.float() + second.load().float(), "f32")
    return tensors


_BLOCK = {f"attn_{part}": f"attn.{part}" for part in "qkv"} | {"attn_output": "attn.proj"}
_BLOCK |= {
    "attn_norm": "norm1",
    "ffn_norm": "norm2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_NAMES = kind.in_blocks("visual.blocks", _BLOCK) | {
    "patch_embd": "visual.patch_embed.proj",
    "position_embd": "visual.pos_embed",
    "output_norm": "visual.merger.norm",
    "projector.up": "visual.merger.linear_fc1",
    "projector.down": "visual.merger.linear_fc2",
    "deep.{}.norm": "visual.deep.{}.norm",
    "deep.{}.up": "visual.deep.{}.linear_fc1",
    "deep.{}.down": "visual.deep.{}.linear_fc2",
}
_MMPROJ = kind.MMPROJ_NAMES | {
    "projector.up": "mm.0",
    "projector.down": "mm.2",
    "deep.{}.norm": "v.deepstack.{}.norm",
    "deep.{}.up": "v.deepstack.{}.fc1",
    "deep.{}.down": "v.deepstack.{}.fc2",
}
KIND = TowerKind(
    Qwen3Vl,
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    ("visual",),
    read_config,
    Naming(_NAMES, _separate, kind.with_flat_patches),
    "qwen3vl_merger",
    read_mmproj,
    Naming(_MMPROJ, _separate_mmproj, kind.with_flat_patches),
    token="<|image_pad|>",
    families=("qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    colours=kind.CLIP,
)
