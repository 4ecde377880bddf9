"""SigLIP's ViT, which SmolVLM and Gemma 3 share."""

from __future__ import annotations

from typing import Any

from ..fields import Fields
from ..model.config import ModelConfig
from . import kind


def names(module: str) -> dict[str, str]:
    own = {
        "patch_embd": f"{module}.embeddings.patch_embedding",
        "position_embd": f"{module}.embeddings.position_embedding",
        "output_norm": f"{module}.post_layernorm",
    }
    block = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
    block |= {"attn_output": "self_attn.out_proj", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    block |= {"attn_norm": "layer_norm1", "ffn_norm": "layer_norm2"}
    return own | kind.in_blocks(f"{module}.encoder.layers", block)


def read_shape(fields: Fields, text: ModelConfig, token_id: int, **defaults: int) -> dict[str, Any]:
    vision = fields.table("vision_config")
    vision = vision.with_defaults({"intermediate_size": 3072, "num_hidden_layers": 12} | defaults)
    shape = kind.read_shape(fields, vision, text, token_id)
    return shape | {
        "norm_eps": vision.get("layer_norm_eps", float, 1e-6),
        "activation": kind.read_activation(vision, "hidden_act", "gelu_pytorch_tanh"),
        "positions": vision.get("image_size", int, 224) // max(shape["patch_size"], 1),
    }
