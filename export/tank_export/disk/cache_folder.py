"""Where tank keeps what it has built or measured for this user."""

from __future__ import annotations

import os
import re
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("TANK_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tank"


def is_cache_entry(path: Path) -> bool:
    """The cache may be a folder in which the user keeps other things, so an entry is known by its name."""
    if not re.fullmatch(r"(?!\.)[\w.-]*-[0-9a-f]{20}", path.name) or path.is_symlink() or not path.is_dir():
        return False
    return os.path.realpath(path.parent) == os.path.realpath(cache_folder() / "bundles")


def tile_table(target: str) -> Path:
    return cache_folder() / "tiles" / f"{target}.json"
