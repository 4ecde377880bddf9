"""Names a bundle in the build cache after everything that it depends on."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import xxhash

import sharktank_like
import tank_runtime
from sharktank_like.sources.source import Source
from tank_runtime.bundle.folder import LARGE_FILE_BYTES, change_stamp, file_sum
from tank_runtime.errors import SourceError
from tank_runtime.files.cache_folder import cache_folder
from tank_runtime.machine.cpu_levels import default_level
from tank_runtime.versions import tool_versions

from ..disk.cache_folder import tile_table
from ..targets import find_target
from .options import input_files


def entry_path(name: str, source: Source, options: Mapping[str, Any]) -> Path:
    """Also starts to watch the inputs, so that a build refuses any that are no longer what the key says."""
    source.watch(others := input_files(options))
    targets = find_target(options.get("target", "auto")).names
    root = source.path if source.path.is_dir() else source.path.parent
    key = {
        "source": [
            (str(file.relative_to(root)), checksum(file)) for file in source.files() if file.is_file()
        ],
        "other inputs": list(map(checksum, others)),
        "options": {**options, "target": targets, "calibration": None, "mmproj": None, "merge_lora": None},
        "cpu": repr(default_level()) if {"cpu", "portable"} & set(targets) else None,
        "tiles": [checksum(table) for table in map(tile_table, targets) if table.exists()],
        "tools": tool_versions(),
        "code": _code_checksum(),
        "other code": [tool_versions(["transformers"]), list(map(checksum, _family_files()))],
    }
    label = re.sub(r"[^\w.-]", "_", Path(os.path.abspath(name)).name, flags=re.ASCII).lstrip(".")[:60]
    digest = xxhash.xxh3_128_hexdigest(json.dumps(key, sort_keys=True).encode())
    return cache_folder() / "bundles" / f"{label}-{digest[:20]}"


def checksum(file: Path) -> str:
    """The checksum of a large file is kept on disk until the file's inode, size or times change."""
    try:
        if file.stat().st_size < LARGE_FILE_BYTES:
            return xxhash.xxh3_128_hexdigest(file.read_bytes())
        stamp = change_stamp(file)
        identity = os.fsencode(f"{file.resolve()} {stamp}")
        memo = cache_folder() / "checksums" / xxhash.xxh3_128_hexdigest(identity)
        if remembered := _read_memo(memo):
            return remembered
        from sharktank_like.progress import stage

        with stage(f"Reading {file.name}"):
            computed = file_sum(file).checksum
    except OSError as error:
        raise SourceError(f"Cannot read {file}: {error.strerror}.") from error
    if change_stamp(file) == stamp:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(json.dumps(computed))
    return computed


def memo_files() -> list[Path]:
    """Lists the files in which `checksum` has kept its results, and no others."""
    return [path for path in (cache_folder() / "checksums").glob("[0-9a-f]" * 32) if _read_memo(path)]


def _read_memo(path: Path) -> str | None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if match := re.fullmatch(rb'"(xxh3:[0-9a-f]{32})"', file.read(64)):
            return match[1].decode()
    return None


def _family_files() -> list[Path]:
    """Lists the Python files of the families that are not tank's. This imports none of them."""
    modules = {entry.module for entry in entry_points(group="tank.families")}
    if registry := sys.modules.get("sharktank_like.families.registry"):
        own = (family.config_class.__module__ for family in registry.REGISTERED.values())
        modules.update(name for name in own if not name.startswith("sharktank_like."))
    files = []
    for top in sorted({name.partition(".")[0] for name in modules}):
        spec = None if top in sys.modules else importlib.util.find_spec(top)
        origin = Path(
            spec.origin if spec and spec.origin else getattr(sys.modules.get(top), "__file__", None) or ""
        )
        files += sorted(origin.parent.rglob("*.py")) if origin.name == "__init__.py" else [origin]
    return [file for file in files if file.is_file()]


def _code_checksum() -> str:
    """In an install from a checkout, tank's code changes while its version number stays the same."""
    digest = xxhash.xxh3_128()
    for package in (
        Path(sharktank_like.__path__[0]),
        Path(__file__).parents[1],
        Path(tank_runtime.__path__[0]),
    ):
        for file in sorted(package.rglob("*.*")):
            if "__pycache__" not in file.parts and file.is_file():
                digest.update(file.read_bytes())
    return digest.hexdigest()
