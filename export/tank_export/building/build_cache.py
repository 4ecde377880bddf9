"""The user's cache of bundles built from a SOURCE. Finding one imports nothing slow and needs no network."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

import sharktank_like
from sharktank_like.sources.locate import locate, locate_offline
from tank_runtime.bundle.file_names import MANIFEST, MORE_TEMPLATES
from tank_runtime.bundle.folder import file_sum, read_manifest
from tank_runtime.errors import BundleError, OptionError, SourceError
from tank_runtime.files.gguf_header import gguf_parts
from tank_runtime.machine import hardware
from tank_runtime.versions import tool_versions

from ..disk.cache_folder import cache_folder, tile_table
from ..targets import find_target
from .api import build_head, build_quickly
from .options import parse_options

_SOURCE_SUFFIXES = (".json", ".jinja", ".safetensors", ".irpa", "_model.bin")
#: The checksum of a file this large is remembered until the file's inode, size or times change.
_REMEMBERED_BYTES = 16 * 2**20


def cached_bundle(source: str, **options: Any) -> Path:
    """The bundle of `source` with these build options, which is built now if it is not in the cache."""
    options = parse_options(options)
    revision = options.pop("revision", None)
    return _cached(source, revision, options, lambda path, bundle: build_quickly(path, bundle, **options))


def cached_draft(source: str, bundle: Path) -> Path:
    """The same for a model or a head that drafts for `bundle`. A model is quantized as that was."""
    manifest = read_manifest(bundle)
    options = {
        "quant": str(manifest.options["quant"]).removesuffix("-static"),
        "head_quant": manifest.options["head_quant"],
        "target": manifest.compiled.target if manifest.compiled else manifest.options["target"],
    }

    def make(path: Path, draft: Path) -> None:
        from sharktank_like.drafters import eagle3

        build_head(path, bundle, draft) if eagle3.matches(path) else build_quickly(path, draft, **options)

    return _cached(source, None, options | {"for": _checksum(bundle / MANIFEST)}, make)


def _cached(
    source: str, revision: str | None, options: Mapping[str, Any], make: Callable[[Path, Path], object]
) -> Path:
    if (known := locate_offline(source, revision)) and _is_whole(bundle := _entry(source, known, options)):
        with contextlib.suppress(OSError):
            os.utime(bundle)  # `tank cache` gives this as its last use.
        return bundle
    from sharktank_like.progress import stage

    with stage(f"Opening {source}"):
        path = locate(source, revision)
    bundle = _entry(source, path, options)
    with _only_builder(bundle):
        if not _is_whole(bundle):
            print(f"Building {source} once, into {bundle}", file=sys.stderr)
            shutil.rmtree(bundle, ignore_errors=True)
            make(path, bundle)
    return bundle


def cached_bundles() -> list[Path]:
    """A name that starts with a dot is that of a build in progress."""
    try:
        return sorted(path for path in (cache_folder() / "bundles").iterdir() if path.name[0] != ".")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise OptionError(f"Cannot read the cache {cache_folder()}: {error.strerror}.") from None


def describe(bundle: Path) -> dict[str, Any]:
    """An entry whose manifest cannot be read has no model and no options."""
    about = {
        "name": bundle.name,
        "path": bundle,
        "bytes": sum(file.lstat().st_size for file in bundle.glob("*")),
        "last_used": time.strftime("%Y-%m-%d %H:%M", time.localtime(bundle.lstat().st_mtime)),
    }
    try:
        manifest = read_manifest(bundle)
    except BundleError:
        return about | {"model": None, "options": {}}
    model = manifest.model or (manifest.head and manifest.head.model)
    return about | {"model": model.architecture if model else "bert", "options": manifest.options}


def remove(name: str) -> None:
    """Removes the bundle with that name or path, or the only one whose name starts so."""
    bundles = cached_bundles()
    found = [path for path in bundles if path.name == name or os.path.abspath(path) == os.path.abspath(name)]
    found = found or [path for path in bundles if name and path.name.startswith(name)]
    if not found:
        raise OptionError(f"The cache has no bundle {name!r}. `tank cache` lists their names.")
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise OptionError(f"{name!r} fits {len(found)} bundles: {names}. Give more of the name.")
    _remove(found)


def clear() -> None:
    """Removes every finished bundle that it can, and names what it could not. A build in progress goes on."""
    from ..disk.atomic import sweep

    sweep(cache_folder() / "bundles")
    _remove([*cached_bundles(), cache_folder() / "checksums"])


def _remove(folders: list[Path]) -> None:
    failures = []
    for folder in folders:
        try:
            shutil.rmtree(folder) if folder.is_dir() and not folder.is_symlink() else folder.unlink()
        except FileNotFoundError:
            pass
        except OSError as error:
            failures.append(f"{folder}: {error.strerror}")
    if failures:
        more = f", nor {len(failures) - 1} more" if len(failures) > 1 else ""
        raise OptionError(f"Cannot remove {failures[0]}{more}. Check who owns the cache folder.")


def _entry(source: str, path: Path, options: Mapping[str, Any]) -> Path:
    target = find_target(options.get("target", "auto")).name
    files = gguf_parts(path)
    if path.is_dir():
        found = (
            file for pattern in ("*", f"{MORE_TEMPLATES}/*", "*/config.json") for file in path.glob(pattern)
        )
        files = [file for file in found if file.name.endswith(_SOURCE_SUFFIXES)]
    calibration = _checksum(Path(options["calibration"])) if "calibration" in options else None
    adapter = None
    if "merge_lora" in options:
        from tank_runtime.lora import adapter_files

        adapter = list(map(_checksum, adapter_files(options["merge_lora"])))
    key = {
        "source": sorted((file.name, _checksum(file)) for file in files if file.is_file()),
        "options": {**options, "target": target, "calibration": calibration, "merge_lora": adapter},
        "cpu": [hardware.cpu_architecture(), *sorted(hardware.cpu_features())] if target == "cpu" else None,
        "tiles": tile_table(target).exists() and _checksum(tile_table(target)),
        "tools": tool_versions(),
        "code": _code_checksum(),
    }
    label = re.sub(r"[^\w.-]", "_", Path(os.path.abspath(source)).name, flags=re.ASCII).lstrip(".")[:60]
    digest = xxhash.xxh3_128_hexdigest(json.dumps(key, sort_keys=True).encode())
    return cache_folder() / "bundles" / f"{label}-{digest[:20]}"


def _checksum(file: Path) -> str:
    try:
        status = file.stat()
        if status.st_size < _REMEMBERED_BYTES:
            return xxhash.xxh3_128_hexdigest(file.read_bytes())
        identity = (
            f"{file.resolve()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        )
        memo = cache_folder() / "checksums" / xxhash.xxh3_128_hexdigest(os.fsencode(identity))
        with contextlib.suppress(OSError, ValueError):
            return json.loads(memo.read_bytes())
        from sharktank_like.progress import stage

        with stage(f"Reading {file.name}"):
            checksum = file_sum(file).checksum
    except OSError as error:
        raise SourceError(f"Cannot read {file}: {error.strerror}.") from error
    # A memo that is only half written is not JSON, and is passed over.
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(json.dumps(checksum))
    return checksum


def _code_checksum() -> str:
    """Our own code, which changes under one version number in an install from a checkout."""
    digest = xxhash.xxh3_128()
    for package in (Path(sharktank_like.__file__).parent, Path(__file__).parents[1]):
        for file in sorted(package.rglob("*.*")):
            if "__pycache__" not in file.parts and file.is_file():
                digest.update(file.read_bytes())
    return digest.hexdigest()


def _is_whole(bundle: Path) -> bool:
    """Sizes only: loading the bundle compares the checksums."""
    try:
        manifest = read_manifest(bundle)
        return all((bundle / name).stat().st_size == file.size for name, file in manifest.files.items())
    except (BundleError, OSError):
        return False


@contextlib.contextmanager
def _only_builder(bundle: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(cache_folder() / "locks" / bundle.name)
    try:
        Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            print("Waiting for another process that is building the same bundle", file=sys.stderr)
            lock.acquire()
    except OSError as error:
        raise OptionError(
            f"Cannot write to the cache {cache_folder()}: {error.strerror}. Set TANK_CACHE to another folder."
        ) from error
    try:
        yield
    finally:
        lock.release()
