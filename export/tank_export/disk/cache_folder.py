"""What the exporter keeps in the user's cache folder."""

from __future__ import annotations

import os
import re
from pathlib import Path

from tank_runtime.files.cache_folder import cache_folder


def is_cache_entry(path: Path) -> bool:
    """The cache may be a folder in which the user keeps other things, so an entry is known by its name."""
    if not re.fullmatch(r"(?!\.)[\w.-]*-[0-9a-f]{20}", path.name) or path.is_symlink() or not path.is_dir():
        return False
    return os.path.realpath(path.parent) == os.path.realpath(cache_folder() / "bundles")


def tile_table(target: str) -> Path:
    return cache_folder() / "tiles" / f"{target}.json"
