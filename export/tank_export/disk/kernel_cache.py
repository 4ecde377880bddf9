"""Keeps traced ops, compiled kernels and linked programs, each under a digest of all that it was made from.

Any number of processes may share the folder. An entry that is missing, damaged or cannot be written only
costs the time to make it again.
"""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import xxhash

from tank_runtime.files.cache_folder import cache_folder
from tank_runtime.versions import tool_versions

#: Beyond this many bytes, the entries that have gone unused for longest are removed.
LIMIT = 2**30
_CHECKSUM_BYTES = 16
_Node = TypeVar("_Node", str, Path)


def folder() -> Path:
    chosen = os.environ.get("TANK_KERNEL_CACHE")
    return Path(chosen).expanduser() if chosen else cache_folder() / "kernels"


def cached(key: Iterable[str | bytes], make: Callable[[], bytes]) -> bytes:
    """Returns what `make` gave for this key before, with the same tools, or else calls it."""
    path = folder() / f"{digest([_tools(), *key])}.kernel"
    if (data := _read(path)) is None:
        data = make()
        with contextlib.suppress(OSError):
            _write(path, data)
    return data


def digest(parts: Iterable[str | bytes]) -> str:
    encoded = (os.fsencode(part) for part in parts)
    return xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, encoded)))


def closure(start: _Node, named_by: Callable[[_Node], Iterable[_Node]]) -> list[_Node]:
    """Lists `start` and all that it reaches, such as a source file and what that includes."""
    found = [start]
    for node in found:
        found += sorted(set(named_by(node)) - set(found))
    return found


def entries() -> list[Path]:
    return list(folder().glob("[0-9a-f]" * 32 + ".kernel"))


@functools.cache
def _tools() -> str:
    return f"{platform.system()} {platform.machine()} {tool_versions()}"


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return data if checksum == xxhash.xxh3_128_digest(data) else None


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _evict(path.parent)
    # It has an entry's kind of name, so that it is evicted if this process is killed.
    partial = path.with_stem(uuid.uuid4().hex)
    try:
        partial.write_bytes(xxhash.xxh3_128_digest(data) + data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@functools.cache
def _evict(_: Path) -> None:
    """Runs once in a process for each folder."""
    with contextlib.suppress(FileNotFoundError):  # Another process is evicting too.
        total, stats = 0, {path: path.stat() for path in entries()}
        for path in sorted(stats, key=lambda path: stats[path].st_mtime, reverse=True):
            total += stats[path].st_size
            if total > LIMIT:
                path.unlink()
