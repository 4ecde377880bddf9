"""Brings the manifest of an earlier release into today's form, so that no other code knows the older ones.

A new format version adds a file that upgrades the one before it, and a line to `_UPGRADES`.
"""

from __future__ import annotations

from typing import Any

from ..manifest import FORMAT_VERSION
from . import version_1, version_2

_UPGRADES = {1: version_1.upgrade, 2: version_2.upgrade}


def migrate(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Leaves `fields` as they are, because the manifest's checksum is of those."""
    for older in range(version, FORMAT_VERSION):
        fields = _UPGRADES[older](fields)
    return fields
