"""Brings the ops of stored programs to today's form, so that nothing else needs to know the earlier ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Config = dict[str, Any]
_CACHE = {
    "dtype": "kv_dtype",
    "layers": "layers",
    "page_size": "page_size",
    "scales": "kv_scales",
    "parts": "parts",
}
_QKV = {name: name for name in ("rope_dim", "norms_values", "gated", "query_growth")}
_QKV |= {"norm": "qk_norm", "kv_matrices": "kv_parts"}
_SOFTMAX = {name: name for name in ("scale", "window", "sinks")}


def _grouping(**groups: dict[str, str]) -> Callable[[Config], Config]:
    """Moves flat fields into `groups`, each of which maps a new name to the old one."""

    def migrate(config: Config) -> Config:
        rest = dict(config)
        moved = {
            group: {new: rest.pop(old) for new, old in names.items() if old in rest}
            for group, names in groups.items()
        }
        return rest | moved

    return migrate


#: For an op's name and version, what gives its fields in the next version.
MIGRATIONS = {
    ("attention", 1): _grouping(qkv=_QKV, softmax=_SOFTMAX, cache=_CACHE),
    ("latent_attention", 1): _grouping(cache=_CACHE),
}
