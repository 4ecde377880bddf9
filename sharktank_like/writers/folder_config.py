"""The config.json of a model. A candidate counts only if its family reads the same model back from it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tank_runtime.errors import OptionError, SourceError

from ..families import FAMILIES, Family
from ..families.folder_style import activation_name, window_types
from ..families.registry import find_family
from ..families.rope_tables import rope_keys, rope_table
from ..fields import Fields
from ..model.config import ModelConfig
from ..tensor_names import DOWN

_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps",
    "max_seq_len": "max_position_embeddings",
}
#: These keys of a source's config.json describe its files and not its model.
_STALE = ("quantization_config", "compression_config", "auto_map", "_name_or_path", "transformers_version")


def describe(config: ModelConfig, original: Mapping[str, Any]) -> tuple[Family, dict[str, Any]]:
    """`original` is the source's own config.json, if it has one. It is kept if it still holds."""
    for family, settings in _candidates(config, original):
        settings = settings | {
            "architectures": [family.model_class],
            "tie_word_embeddings": config.tied_embeddings,
        }
        with contextlib.suppress(SourceError):
            found = family.read_config(Fields(settings, "config.json"))
            if found.max_seq_len == config.max_seq_len and _alike(found.network, config.network):
                return family, settings
    raise OptionError(
        f"No config.json that tank can write describes this {config.architecture} model. "
        "Write an .irpa or .safetensors file."
    )


def _candidates(config: ModelConfig, original: Mapping[str, Any]) -> Iterator[tuple[Family, dict[str, Any]]]:
    if not (own := find_family(config.architecture)):
        return
    if (text := original.get("text_config") or original).get("model_type") == config.architecture:
        yield own, {key: value for key, value in text.items() if key not in _STALE}
    # llama.cpp takes several families for one, such as Mistral for Llama.
    alike = {name: family for name, family in FAMILIES.items() if family.config_class is type(config)}
    for name, family in ({config.architecture: own} | alike).items():
        keys = {key: getattr(config, field) for field, key in {**_KEYS, **family.folder.keys}.items()}
        settings = {"model_type": name} | keys | _shared(config) | family.folder.settings(config)
        yield family, {key: value for key, value in settings.items() if key != "rope_scaling" or value}


def _shared(config: ModelConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "hidden_act": activation_name(config),
        "attention_bias": any(name.startswith("attn_") for name in config.biases),
        "sliding_window": config.window or None,
        **rope_keys(rope_table(config.rope, config.head_dim)),
    }
    if DOWN[0] in config.biases:
        settings["mlp_bias"] = True
    if 0 < len(config.windowed_layers) < config.layers:
        settings |= window_types(config)
    return settings


def _alike(first: Any, second: Any) -> bool:
    """Compares layers. A GGUF file has rounded their numbers to f32."""
    if dataclasses.is_dataclass(first) and type(first) is type(second):
        names = (each.name for each in dataclasses.fields(first))
        return all(_alike(getattr(first, name), getattr(second, name)) for name in names)
    if isinstance(first, tuple) and isinstance(second, tuple):
        if all(isinstance(each, str) for each in first + second):
            return set(first) == set(second)
        return len(first) == len(second) and all(map(_alike, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-5)
    return bool(first == second)
