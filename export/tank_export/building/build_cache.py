"""The user's cache of bundles built from a SOURCE. Finding one imports nothing slow and needs no network."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sharktank_like.sources.locate import find_source, locate_offline
from sharktank_like.sources.source import Code, Source
from tank_runtime.bundle.file_names import MANIFEST, PARAMETERS, PROGRAMS
from tank_runtime.bundle.folder import check_files, read_manifest
from tank_runtime.errors import BundleError, OptionError
from tank_runtime.files.cache_folder import cache_folder

from ..disk import kernel_cache
from ..disk.cache_folder import is_cache_entry
from .api import build_head, build_quickly
from .cache_key import checksum, entry_path, memo_files
from .options import parse_options


def cached_bundle(source: str, before_build: Callable[[], None] | None = None, /, **options: Any) -> Path:
    """Returns the bundle of `source` with these build options, and builds it if the cache lacks it.

    `before_build` may refuse that, before anything is downloaded.
    """
    options = parse_options(options)
    if "entry_points" in options:
        raise OptionError("--entry-points is for `tank export` and `tank build`. tank itself needs them all.")
    revision = options.pop("revision", None)
    return _cached(
        source, revision, options, lambda found, entry: build_quickly(found, entry, **options), before_build
    )


def cached_draft(source: str, bundle: Path) -> Path:
    """As `cached_bundle`, for a head or a model that drafts for `bundle`. A model gets its quantization."""
    manifest = read_manifest(bundle)
    options = {
        "quant": str(manifest.options["quant"]).removesuffix("-static"),
        "head_quant": manifest.options["head_quant"],
        "target": ",".join(manifest.targets),
    }

    def build(found: Source, entry: Path) -> None:
        if found.is_draft_head:
            build_head(found, bundle, entry)
        else:
            build_quickly(found, entry, **options)

    return _cached(source, None, options | {"for": checksum(bundle / MANIFEST)}, build)


def _cached(
    name: str,
    revision: str | None,
    options: Mapping[str, Any],
    build: Callable[[Source, Path], object],
    before_build: Callable[[], None] | None = None,
) -> Path:
    if (known := locate_offline(name, revision)) and _is_intact(
        entry := entry_path(name, Source(known, code=Code.of(options)), options)
    ):
        with contextlib.suppress(OSError):
            os.utime(entry)  # `tank cache` gives this as its last use.
        return entry
    from sharktank_like.progress import stage

    with stage(f"Opening {name}"):
        if before_build:
            before_build()
        source = find_source(name, revision, Code.of(options))
    entry = entry_path(name, source, options)
    with _build_lock(entry):
        if not _is_intact(entry):
            print(f"Building {name} {'again' if entry.exists() else 'once'}, into {entry}", file=sys.stderr)
            build(source, entry)
    return entry


def cached_bundles() -> list[Path]:
    """Lists the finished entries. A folder that holds nothing of tank's is not one."""
    try:
        folders = sorted(filter(is_cache_entry, (cache_folder() / "bundles").iterdir()))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise OptionError(f"Cannot read the cache {cache_folder()}: {error.strerror}.") from None
    return [
        path
        for path in folders
        if any(os.path.lexists(path / name) for name in (MANIFEST, PARAMETERS, *PROGRAMS))
    ]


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
    return about | {"model": model.architecture if model else "encoder", "options": manifest.options}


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
    _remove(found, [])


def clear() -> None:
    """Removes every finished bundle and kernel, and names what it could not. A build in progress goes on."""
    from ..disk.atomic import sweep

    sweep(cache_folder() / "bundles")
    _remove(cached_bundles(), [*memo_files(), *kernel_cache.entries()])


def _remove(entries: list[Path], memos: list[Path]) -> None:
    failures = []
    for path in (*entries, *memos):
        try:
            if path in entries:
                _remove_entry(path)
            else:
                path.unlink()
        except FileNotFoundError:
            pass
        except OSError as error:
            failures.append(f"{path}: {error.strerror}")
    if failures:
        more = f", nor {len(failures) - 1} more" if len(failures) > 1 else ""
        raise OptionError(f"Cannot remove {failures[0]}{more}. Check who owns the cache folder.")


def _remove_entry(entry: Path) -> None:
    """Files that the user added to an entry stay, and then its folder does too."""
    from ..disk.bundle_folder import own_files

    # The manifest goes last, because it says which files are tank's.
    for name in sorted(own_files(entry), key=lambda name: name == MANIFEST):
        (entry / name).unlink(missing_ok=True)
    if not any(entry.iterdir()):
        entry.rmdir()


def _is_intact(entry: Path) -> bool:
    """`load` compares the checksums again, but a process hashes a large file only once."""
    try:
        check_files(entry, read_manifest(entry))
    except BundleError:
        return False
    return True


@contextlib.contextmanager
def _build_lock(bundle: Path) -> Iterator[None]:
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
