"""Mixtral: Mistral with experts. Its GGUF files say that they are Llama."""

from __future__ import annotations

from dataclasses import replace

from ..fields import Fields
from ..model.config import ModelConfig
from . import llama, llama_gguf, sparse
from .family import Family
from .folder_style import FolderStyle
from .settings import read_window, refuse_features, with_window
from .tensor_names import Tensors, renamed

_PROJECTIONS = ("w1", "w3", "w2")
_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "rope_theta": 1e6}


def read_config(fields: Fields) -> ModelConfig:
    refuse_features(fields, supported=("sliding_window", *sparse.KEYS))
    if "num_key_value_heads" not in fields.nulls:  # A null means one for each head.
        fields = fields.with_defaults({"num_key_value_heads": 8})
    config = sparse.with_experts(llama.read_shape(fields, sparse.Sparse, "mixtral", _DEFAULTS), fields, 8, 2)
    return with_window(config, fields, read_window(fields, 0), range(config.layers))


def separate(config: sparse.Sparse, tensors: Tensors) -> Tensors:
    return sparse.by_expert(config, renamed(tensors, {".mlp.": ".block_sparse_moe."}), _PROJECTIONS)


MODULES = llama.MODULES | sparse.modules("block_sparse_moe", "gate", _PROJECTIONS)
_GGUF = replace(llama_gguf.STYLE, settings=sparse.GGUF_KEYS)
_FOLDER = FolderStyle(sparse.FOLDER_KEYS)
FAMILY = Family(
    "MixtralForCausalLM",
    sparse.Sparse,
    read_config,
    MODULES,
    llama.adapt,
    _GGUF,
    separate=separate,
    folder=_FOLDER,
)
