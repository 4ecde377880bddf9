"""DeepSeek V3.2 and GLM-5: DeepSeek V3 with sparse attention, whose indexer picks the keys."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ...fields import Fields
from ...layers import LatentAttention
from ...layers.indexer import Indexer
from ...model.config import ModelConfig
from .. import sigmoid_routed
from ..folder_style import by_layer
from ..tensor_names import Tensors
from . import gguf, huggingface
from .blocks import DeepseekV3

T = TypeVar("T")
_LOG = logging.getLogger(__name__)
#: Each of our fields has a key in config.json, a key in GGUF, and a largest value that the kernels take.
_SETTINGS = {
    "index_heads": ("index_n_heads", "attention.indexer.head_count", 128),
    "index_dim": ("index_head_dim", "attention.indexer.key_length", 128),
    "picked_keys": ("index_topk", "attention.indexer.top_k", 4096),
}
_DEFAULTS = {
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048, "rms_norm_eps": 1e-6,
    "max_position_embeddings": 163840,
}  # fmt: skip
_GLM_DEFAULTS = _DEFAULTS | {
    "index_n_heads": 32, "q_lora_rank": 2048, "v_head_dim": 256, "qk_nope_head_dim": 192, "n_group": 1,
    "topk_group": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 202752,
}  # fmt: skip
_TYPES = "attention.indexer.types"
#: llama.cpp takes a file with this context and without `_TYPES` for GLM-5.2, whose layers share in fours.
_GLM_5_2_CONTEXT = 2**20


@dataclass(frozen=True)
class Indexed(DeepseekV3):
    index_heads: int = 0
    index_dim: int = 0
    picked_keys: int = 0
    #: These layers have no indexer, and attend to the keys that the last one picked.
    sharing_layers: tuple[int, ...] = ()

    def latent_attention(self, layer: int) -> LatentAttention:
        indexer = Indexer(
            layer, self.hidden_size, self.query_latent_dim, self.index_heads, self.index_dim,
            self.picked_keys, self.max_positions, self.latent_dim + self.head_dim, self.rope.table(),
            interleaved=self.architecture == "glm_moe_dsa", shares=layer in self.sharing_layers,
        )  # fmt: skip
        return replace(super().latent_attention(layer), indexer=indexer)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for name, (key, _, most) in _SETTINGS.items():
            if not 1 <= getattr(self, name) <= most:
                yield f"{key} is {getattr(self, name)}, and must be from 1 to {most}"
        if self.index_dim < self.head_dim or not self.query_latent_dim:
            yield "the indexer needs a q_lora_rank, and an index_head_dim of at least qk_rope_head_dim"
        if set(self.sharing_layers) - set(range(1, self.layers)):
            yield "only layers after the first can share an indexer"


def _read(fields: Fields, architecture: str, defaults: Mapping[str, Any]) -> Indexed:
    # transformers ignores these two keys, and other programs do not.
    for key, value in {"rope_interleave": True, "indexer_rope_interleave": defaults is _GLM_DEFAULTS}.items():
        if fields.get(key, bool, value) != value:
            raise fields.error(key, f"must be {str(value).lower()} in this family")
    if set(fields.get("layer_types", tuple[str, ...], ())) - {
        "indexed_attention",
        "deepseek_sparse_attention",
    }:
        raise fields.error("layer_types", "must say indexed_attention for each layer")
    if "q_lora_rank" in fields.nulls:
        raise fields.error("q_lora_rank", "is null, but the indexer reads that latent")
    # NVIDIA's copies give the number of experts under both of its names.
    if fields.get("num_experts", int, experts := fields.get("n_routed_experts", int, 256)) != experts:
        raise fields.error("num_experts", "contradicts n_routed_experts. Remove one of them")
    fields = fields.with_defaults(defaults).with_values({"layer_types": None, "num_experts": None})
    own = {name: fields.get(key, int) for name, (key, *_) in _SETTINGS.items()}
    config = huggingface.read_shape(fields, Indexed, architecture, 0, defaults, own)
    return replace(
        config, dense_layers=huggingface.dense_layers(fields, fields.get("first_k_dense_replace", int, 3))
    )


def read_config(fields: Fields) -> ModelConfig:
    return _read(fields, "deepseek_v32", _DEFAULTS)


def read_glm_config(fields: Fields) -> ModelConfig:
    config = _read(fields, "glm_moe_dsa", _GLM_DEFAULTS)
    key = "indexer_types" if "indexer_types" in fields else "index_topk_pattern"
    if key not in fields:
        period, offset = fields.get("index_topk_freq", int, 1), fields.get("index_skip_topk_offset", int, 2)
        return replace(config, sharing_layers=_periodic(config.layers, max(period, 1), offset))
    kinds = fields.get(key, str if isinstance(fields.values[key], str) else tuple[str, ...])
    if len(kinds) != config.layers or set(kinds) - {"full", "shared", "F", "S"}:
        raise fields.error(key, "must say full or shared for each layer")
    return replace(config, sharing_layers=tuple(i for i, kind in enumerate(kinds) if kind in ("shared", "S")))


def _periodic(layers: int, period: int, offset: int) -> tuple[int, ...]:
    return tuple(layer for layer in range(layers) if max(layer - offset + 1, 0) % period)


def _without_idle_indexers(config: Indexed, tensors: dict[str, T], prefix: str) -> dict[str, T]:
    """Some files give the sharing layers a copy of an indexer, for programs that expect one everywhere."""
    idle = tuple(map(prefix.format, config.sharing_layers))
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(idle)}
    if len(kept) < len(tensors):
        _LOG.warning(
            "tank leaves out %d tensors of indexers in layers that share one.", len(tensors) - len(kept)
        )
    return kept


def _separate(config: Indexed, tensors: Tensors) -> Tensors:
    tensors = _without_idle_indexers(config, tensors, "model.layers.{}.self_attn.indexer.")
    return sigmoid_routed.separate(config, tensors)


def _glm_settings(config: Indexed) -> dict[str, Any]:
    kinds = by_layer(config, config.sharing_layers, "shared", "full")
    return huggingface.folder_settings(config) | {"indexer_types": kinds}


def _mtp(config: Indexed) -> tuple[ModelConfig, dict[str, str]]:
    return sigmoid_routed.mtp(replace(config, sharing_layers=()))


def _read_glm_gguf(config: Indexed, fields: Fields, tensors: dict[str, Any]) -> Indexed:
    layers = range(min(config.layers, 2**11))
    if _TYPES in fields:
        if len(full := fields.get(_TYPES, tuple[bool, ...])) < config.layers:
            raise fields.error(_TYPES, "must have a value for each layer")
        sharing = tuple(layer for layer in layers if not full[layer])
    elif config.max_seq_len >= _GLM_5_2_CONTEXT:
        sharing = _periodic(len(layers), 4, 3)
    else:
        sharing = tuple(layer for layer in layers[1:] if f"blk.{layer}.indexer.attn_k.weight" not in tensors)
    config = replace(gguf.STYLE.read(config, fields, tensors), sharing_layers=sharing)  # type: ignore[assignment,call-arg]
    for name in tensors.keys() - _without_idle_indexers(config, tensors, "blk.{}.indexer."):
        del tensors[name]
    return config


def _write_glm_gguf(config: Indexed, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    settings, tensors = gguf.STYLE.write(config, tensors)
    return settings | {
        _TYPES: [layer not in config.sharing_layers for layer in range(config.layers)]
    }, tensors


_STYLE = replace(
    gguf.STYLE,
    architecture="deepseek32",
    settings={**gguf.STYLE.settings, **{key: name for name, (_, key, _) in _SETTINGS.items()}},
)
_GLM_STYLE = replace(
    _STYLE, architecture="glm-dsa", read=_read_glm_gguf, write=_write_glm_gguf,
    handled=(*_STYLE.handled, "sharing_layers"),
)  # fmt: skip
_OWN = {"attn_q_b": "wq_b", "attn_k": "wk", "k_norm": "k_norm", "proj": "weights_proj"}
_MODULES = huggingface.MODULES | {
    f"blk.{{}}.indexer.{ours}": f"model.layers.{{}}.self_attn.indexer.{theirs}"
    for ours, theirs in _OWN.items()
}
_FOLDER = replace(
    huggingface.FOLDER,
    keys={**huggingface.FOLDER.keys, **{name: key for name, (key, *_) in _SETTINGS.items()}},
)
FAMILY = replace(
    huggingface.FAMILY, model_class="DeepseekV32ForCausalLM", config_class=Indexed, read_config=read_config,
    modules=_MODULES, gguf=_STYLE, makers_code=None, separate=_separate, mtp=_mtp,
    chat_template=Path(__file__).with_name("v3_2.jinja"), folder=_FOLDER,
)  # fmt: skip
GLM = replace(
    FAMILY,
    model_class="GlmMoeDsaForCausalLM",
    read_config=read_glm_config,
    gguf=_GLM_STYLE,
    chat_template=None,
    folder=replace(_FOLDER, settings=_glm_settings),
)
