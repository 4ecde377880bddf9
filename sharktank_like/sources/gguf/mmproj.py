"""The file in which llama.cpp keeps a model's tower. Packed matrices are widened, as towers run wide."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...fields import Fields
from ...model.config import ModelConfig
from ...model.tower import Tower
from ...towers import TOWERS
from ...towers.kind import Mmproj, Tensors
from ..towers import named
from . import reader

#: The tensors that read sound start with these.
_AUDIO = ("a.", "mm.a.")


def read(path: Path, model: Path, text: ModelConfig, dtype: str) -> Tower:
    """`model` is the language model's file. Its tokenizer has the picture's token, so that is left open."""
    (top, stored), about_text = reader.read(path), reader.read_part(model)[0]
    if (kind := top.get("general.architecture", str)) != "clip":
        raise top.error("general.architecture", f"is {kind!r:.60}, so this is not an mmproj file")
    key = "clip.vision.projector_type" if "clip.vision.projector_type" in top else "clip.projector_type"
    kinds = {each.projector: each for each in TOWERS.values()}
    if (projector := top.get(key, str)) not in kinds:
        raise top.error(key, f"is {projector!r:.60}. Supported: {', '.join(kinds)}")
    vision, tower = _under(top, "clip.vision."), kinds[projector]
    if text.architecture not in tower.families:
        raise top.error(key, f"is {projector!r}, which is not the tower of a {text.architecture} model")
    tensors = {name: each.lazy(dtype) for name, each in stored.items() if not name.startswith(_AUDIO)}
    shared = _shared(top, vision, text)
    tensors = _unswapped(tensors, shared)
    text_settings = _under(about_text, about_text.get("general.architecture", str) + ".")
    config, processor = tower.read_mmproj(Mmproj(vision, tensors, text, text_settings, shared))
    config.check(text, str(path))
    return Tower(config, named(config, tower.mmproj, tensors, str(path)), processor)


def _under(top: Fields, prefix: str) -> Fields:
    own = {key.removeprefix(prefix): value for key, value in top.values.items() if key.startswith(prefix)}
    return Fields(own, top.where, prefix)


def _shared(top: Fields, vision: Fields, text: ModelConfig) -> dict[str, Any]:
    hidden, heads = vision.get("embedding_length", int), vision.get("attention.head_count", int)
    patch, is_silu = vision.get("patch_size", int), top.get("clip.use_silu", bool, False)
    if not (is_silu or top.get("clip.use_gelu", bool, False)):
        raise top.error("clip.use_gelu", "and clip.use_silu are both false, so the activation is unknown")
    return {
        "hidden_size": hidden,
        "intermediate_size": vision.get("feed_forward_length", int),
        "layers": vision.get("block_count", int),
        "heads": heads,
        "head_dim": hidden // max(heads, 1),
        "norm_eps": float(f"{vision.get('attention.layer_norm_epsilon', float):.7g}"),
        "activation": "silu" if is_silu else "gelu_tanh",
        "patch_size": patch,
        "output_size": vision.get("projection_dim", int),
        "token_id": text.vocab_size,
        "filler_id": 0,
        "mean": vision.get("image_mean", tuple[float, ...]),
        "std": vision.get("image_std", tuple[float, ...]),
        "positions": vision.get("image_size", int) // max(patch, 1),
    }


def _unswapped(tensors: Tensors, sizes: Mapping[str, Any]) -> Tensors:
    """Early converters gave an MLP's two matrices each other's names. Such files are still published."""
    down, wide = tensors.get("v.blk.0.ffn_down.weight"), (sizes["intermediate_size"], sizes["hidden_size"])
    if down is None or down.type.shape != wide or wide[0] == wide[1]:
        return tensors
    others = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {".".join(others.get(part, part) for part in name.split(".")): t for name, t in tensors.items()}
