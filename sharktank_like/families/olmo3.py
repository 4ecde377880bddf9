"""Olmo 3: norms after the branches only, a norm over all of q and of k, and windows with a plain RoPE."""

from __future__ import annotations

from dataclasses import replace

from ..fields import Fields
from ..layers import Attention, Block, Residual
from ..model.config import ModelConfig
from . import gemma3, llama, windowed
from .family import Family
from .folder_style import FolderStyle
from .gguf_style import GgufStyle
from .rope_settings import read_ropes
from .settings import read_window, refuse_features, with_window
from .windowed import TwoRopes

_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 2048}


class Olmo3(TwoRopes):
    def block(self, layer: int) -> Block:
        return (
            Residual(None, self.attention(layer), self.norm(f"blk.{layer}.post_attention_norm")),
            Residual(None, self.mlp(layer), self.norm(f"blk.{layer}.post_ffw_norm")),
        )

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), whole_norms=self.whole_norms(layer))


def _with_rope_by_layer_type(fields: Fields) -> Fields:
    """transformers 5.3 saves one flat table. Its base is for all layers, but its scaling is not."""
    flat = fields.table("rope_parameters").values
    if not flat or flat.keys() & {"full_attention", "sliding_attention"}:
        return fields
    tables = {"full_attention": flat, "sliding_attention": {"rope_theta": flat.get("rope_theta")}}
    return fields.with_values({"rope_parameters": tables})


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("sliding_window", "layer_types"))
    fields = _with_rope_by_layer_type(fields.with_defaults(_DEFAULTS))
    theta = fields.get("rope_theta", float, 5e5)
    config = llama.read_shape(
        fields, Olmo3, "olmo3", {}, lambda fields, head_dim: read_ropes(fields, head_dim, theta, theta)[0]
    )
    config = with_window(
        config, fields, read_window(fields, 4096), (i for i in range(config.layers) if (i + 1) % 4)
    )
    local = read_ropes(fields, config.head_dim, theta, theta)[1] if config.window else None
    return replace(config, window_rope=local, biases=llama.attention_biases(fields))


_GGUF = GgufStyle("olmo2", window_period=4, window_theta=None, dtype="bf16")
_FOLDER = FolderStyle(settings=windowed.settings)
FAMILY = Family("Olmo3ForCausalLM", Olmo3, read_config, gemma3.MODULES, llama.adapt, _GGUF, folder=_FOLDER)
