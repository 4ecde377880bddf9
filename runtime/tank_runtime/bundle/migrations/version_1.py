"""Format version 1 had one cache with a count of layers, where version 2 has a list of pools."""

from __future__ import annotations

from typing import Any

_MOST_LAYERS = 1024
#: These targets had machine code. The others had PTX 8.7, and no manifest said which CUDA that needs.
_MACHINE_CODE = ("sm_90", "sm_120")


def upgrade(fields: dict[str, Any]) -> dict[str, Any]:
    """A damaged manifest passes through, for its validation to refuse."""
    match fields:
        case {"compiled": {"driver": "cuda", "tuned": True, "target": target} as compiled}:
            needed = [12, 0] if target in _MACHINE_CODE else [12, 8]
            fields = fields | {"compiled": compiled | {"cuda_version": needed}}
    match fields:
        case {"model": {"cache": {"layers": int(count)} as cache} as model} if count <= _MOST_LAYERS:
            pool = cache | {"name": "kv", "kind": "paged_kv", "layers": list(range(count))}
            return fields | {"model": model | {"pools": [pool]}}
    return fields
