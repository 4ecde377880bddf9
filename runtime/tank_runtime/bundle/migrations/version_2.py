"""Format version 2 did not keep a model's sampling defaults, and only a new build can add them."""

from __future__ import annotations

from typing import Any


def upgrade(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"sampling": {}}
