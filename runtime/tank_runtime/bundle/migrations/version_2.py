"""Format version 2 kept neither a model's sampling defaults nor the order of its adapters' rows.

Only a new build can add the defaults. The order follows from the architecture.
"""

from __future__ import annotations

from typing import Any


def upgrade(fields: dict[str, Any]) -> dict[str, Any]:
    match fields:
        case {"model": {"architecture": "llama" | "mistral", "pools": [{"head_dim": size}, *_]} as model}:
            fields = fields | {"model": model | {"lora_order": {"torchtune_head_dim": size}}}
    return fields | {"sampling": {}}
