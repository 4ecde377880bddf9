"""Reading and writing a bundle's manifest, and checking its files against it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from ..errors import BundleError
from ..files.textfiles import refuse_lfs_pointer
from ..machine.hardware import cpu_count
from .file_names import MANIFEST, PROGRAMS
from .manifest import FORMAT_VERSION, ITEM_BYTES, FileSum, Manifest
from .migrations import migrate
from .migrations.seeding import add_seeding

MAX_MANIFEST_BYTES = 64 << 20
#: A file's checksum is the hash of its chunks' hashes, so this size is part of the format.
_CHUNK_BYTES = 64 << 20
_READ_BYTES = 512 << 10
_MAX_THREADS = 32
#: A process hashes a file of this size only once, unless the file changes.
LARGE_FILE_BYTES = 16 << 20
_REBUILD = "Copy the bundle again, or rebuild it with `tank build`."


def holds_bundle(folder: Path) -> bool:
    """The manifest may be damaged. It needs a program beside it, as other tools write a manifest.json too."""
    return os.path.exists(folder / MANIFEST) and any(os.path.exists(folder / name) for name in PROGRAMS)


def read_manifest(folder: str | os.PathLike[str]) -> Manifest:
    """Reads and validates the manifest of the bundle in `folder`, of any format version up to today's."""
    path = Path(folder) / MANIFEST
    fields = _read_object(path)
    version = fields.get("format_version")
    if type(version) is not int or version < 1:
        raise BundleError(f"{path} has no format_version, so it is not a tank manifest. {_REBUILD}")
    if version > FORMAT_VERSION:
        raise BundleError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade tank, or rebuild the bundle with this release."
        )
    checksum = fields.pop("checksum", None)
    try:
        manifest = msgspec.convert(migrate(fields, version), Manifest)
    except msgspec.ValidationError as error:
        raise BundleError(f"{path} is damaged: {error}. {_REBUILD}") from None
    if fault := next(_faults(manifest), None):
        raise BundleError(f"{path} is damaged: {fault}. {_REBUILD}")
    # The runtime bounds token ids and pages by these numbers, so it must not trust edited ones.
    if checksum != _fields_sum(fields):
        raise BundleError(f"{path} was changed after it was written. {_REBUILD}")
    return add_seeding(manifest)


def write_manifest(folder: str | os.PathLike[str], manifest: Manifest) -> None:
    fields = json.loads(msgspec.json.encode(manifest)) | {"format_version": FORMAT_VERSION}
    if manifest.model and manifest.model.paged_pools:
        # This follows from the pools, and is written only so that other hosts need not work it out.
        tensors = manifest.model.tensors
        fields["model"]["caches"] = [{"page_elements": size, "dtype": dtype} for size, dtype in tensors]
    fields = {"format_version": FORMAT_VERSION, "checksum": _fields_sum(fields)} | fields
    (Path(folder) / MANIFEST).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")


def file_sum(path: str | os.PathLike[str]) -> FileSum:
    """Returns the size and checksum of a file. Several threads read it, each through a small buffer."""
    if os.stat(path).st_size < LARGE_FILE_BYTES:
        return _hash_file(path)
    return _hash_file_once(os.path.realpath(path), change_stamp(Path(path)))


@functools.lru_cache(maxsize=16)
def _hash_file_once(path: str, _stamp: tuple[int, ...]) -> FileSum:
    return _hash_file(path)


def _hash_file(path: str | os.PathLike[str]) -> FileSum:
    size = os.stat(path).st_size
    starts = range(0, size, _CHUNK_BYTES)
    with ThreadPoolExecutor(min(cpu_count(), _MAX_THREADS)) as pool:
        digests = b"".join(pool.map(lambda start: _chunk_digest(path, start), starts))
    return FileSum(size, "xxh3:" + xxhash.xxh3_128_hexdigest(digests))


def check_files(
    folder: str | os.PathLike[str], manifest: Manifest, names: Iterable[str] | None = None
) -> None:
    """Refuses a bundle whose files, or those of them in `names`, are not what the manifest says."""
    wanted = set(manifest.files if names is None else names)
    for name, expected in manifest.files.items():
        if name not in wanted:
            continue
        path = Path(folder) / name
        if not path.is_file():
            raise BundleError(f"{path} is missing. {_REBUILD}")
        try:
            if (size := path.stat().st_size) != expected.size:
                refuse_lfs_pointer(path, BundleError)
                raise BundleError(f"{path} has {size:,} bytes and should have {expected.size:,}. {_REBUILD}")
            if file_sum(path) != expected:
                raise BundleError(f"{path} is damaged: its checksum is not the manifest's. {_REBUILD}")
        except OSError as error:
            raise BundleError(f"Cannot read {path}: {error.strerror}.") from None


def stamp(file: Path | int) -> tuple[int, ...]:
    """Returns a value that changes when the file is written or replaced, and () if it is missing."""
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def change_stamp(path: Path) -> tuple[int, ...]:
    """As `stamp`, but it also changes when the file, or the link to it, is moved away and put back."""
    try:
        return *stamp(path), os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns
    except (OSError, ValueError):
        return ()


@contextlib.contextmanager
def unchanged(folder: Path) -> Iterator[Manifest]:
    """Gives the manifest, and afterwards refuses what the block loaded if the bundle changed meanwhile."""
    stamps = {MANIFEST: stamp(folder / MANIFEST)}
    manifest = read_manifest(folder)
    stamps |= {name: stamp(folder / name) for name in manifest.files}
    yield manifest
    for name, before in stamps.items():
        if stamp(folder / name) != before:
            raise BundleError(f"{folder / name} changed while the bundle was loading. Load it again.")


def _chunk_digest(path: str | os.PathLike[str], start: int) -> bytes:
    digest, buffer, left = xxhash.xxh3_128(), memoryview(bytearray(_READ_BYTES)), _CHUNK_BYTES
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        while left and (count := file.readinto(buffer[:left])):
            digest.update(buffer[:count])
            left -= count
    return digest.digest()


def _fields_sum(fields: dict[str, Any]) -> str:
    return "xxh3:" + xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())


def _read_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        reason = f"has no {MANIFEST}" if path.parent.is_dir() else "is not a folder"
        raise BundleError(
            f"{path.parent} is not a bundle: it {reason}. Make one with `tank build SOURCE -o BUNDLE`."
        )
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise BundleError(f"{path} is larger than {MAX_MANIFEST_BYTES >> 20} MiB. {_REBUILD}")
        refuse_lfs_pointer(path, BundleError)
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise BundleError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path} is not valid JSON: {error}. {_REBUILD}") from None
    if not isinstance(fields, dict):
        raise BundleError(f"{path} does not hold a JSON object. {_REBUILD}")
    return fields


def _faults(manifest: Manifest) -> Iterator[str]:
    """Yields what is wrong with a manifest whose fields have the right types."""
    for name in manifest.files:
        if any(part in ("", ".", "..") for part in name.split("/")) or set(name) & set("\\:\0"):
            yield f"the file name {name!r} leaves the folder"
    for name, parameter in manifest.all_parameters.items():
        if parameter.dtype not in ITEM_BYTES or min(parameter.shape, default=0) < 0:
            yield f"parameter {name} has the type {list(parameter.shape)} {parameter.dtype}"
    if (model := manifest.model) is None:
        return
    sizes = [(name, getattr(model, name)) for name in ("vocab_size", "heads", "max_seq_len")]
    sizes.append(("the number of pools", len(model.pools)))
    if tower := model.tower:
        sizes += [(f"the tower's {name}", getattr(tower, name)) for name in ("patch_size", "merge")]
        if not 0 <= tower.filler_id < model.vocab_size:
            yield "the tower's filler_id is outside the vocabulary"
    for pool in model.pools:
        if pool.dtype not in ITEM_BYTES:
            yield f"the pool {pool.name} has the unknown dtype {pool.dtype!r}"
        if pool.page_size != model.page_size:
            yield "the pools differ in page_size"
        if min(pool.layers, default=-1) < 0:
            yield f"the pool {pool.name} has the layers {list(pool.layers)}"
        sizes += [(name, getattr(pool, name)) for name in ("page_size", "kv_heads", "head_dim", "parts")]
        sizes += [(name, getattr(pool, name)) for name in ("window", "spare_layers") if getattr(pool, name)]
        if pool.kind == "recurrent":
            sizes.append(("state_elements", pool.state_elements))
    if model.pools and model.pools[0].kind == "recurrent":
        yield "the first of the pools does not hold keys and values"
    if len(set(layers := model.cached_layers)) < len(layers):
        yield "the pools list one of the layers twice"
    for name, size in sizes:
        if not 0 < size < 2**31:
            yield f"{name} is {size}"
    if len({(pool.page_elements / pool.parts, pool.dtype) for pool in model.paged_pools}) > 1:
        yield "the parts of a page differ in size or dtype"
