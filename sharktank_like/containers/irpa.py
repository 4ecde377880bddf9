"""IREE parameter archives, read and written one tensor at a time.

A file is a header, a table of entries, their names and metadata, and their data. Each entry's metadata is
the `PYTORCH:{json}` of iree-turbine, to which we add a checksum of the data.
"""

from __future__ import annotations

import functools
import itertools
import json
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from ..fields import Fields, read_start
from ..tensors import DTYPES, LazyTensor, TensorType
from . import streaming, unfinished

MAGIC = b"IRPA"
#: A header has the magic, two version numbers, its size, the next header, flags, the entry count, and the
#: offset and length of the table, the labels and the data.
_HEADER = struct.Struct("<4sHHQQQQ6Q")
#: An entry has its size, kind and flags, the spans of its name and metadata, an alignment and the data.
_ENTRY = struct.Struct("<QIQ2Q2QQ2Q")
_SKIPPED, _DATA = 0, 2
_TABLE_ALIGNMENT, _DATA_ALIGNMENT, _FILE_ALIGNMENT = 16, 256, 4096
_PREFIX = b"PYTORCH:"
_TORCH_NAMES = {name: str(dtype).removeprefix("torch.") for name, dtype in DTYPES.items()}
_OUR_NAMES = {theirs: ours for ours, theirs in _TORCH_NAMES.items()}
_LARGEST_INDEX, _MOST_ENTRIES, _LARGEST_LABEL = 64 * 2**20, 100_000, 4096


def write(path: Path, tensors: Mapping[str, LazyTensor], advance: Callable[[int], object]) -> None:
    """Calls `advance` with the size of each tensor that it has written."""
    index_size = len(_index(tensors, dict.fromkeys(tensors, streaming.NO_CHECKSUM)))
    sizes = (_rounded_up(lazy.type.nbytes, _DATA_ALIGNMENT) for lazy in tensors.values())
    *offsets, end = itertools.accumulate(sizes, initial=index_size)
    with path.open("wb") as file:
        checksums = streaming.write_tensors(file, tensors, dict(zip(tensors, offsets, strict=True)), advance)
        file.truncate(_rounded_up(end, _FILE_ALIGNMENT))
        file.seek(0)
        file.write(_index(tensors, checksums))


def read(path: Path, checked: bool = True) -> dict[str, LazyTensor]:
    """An entry without tensor metadata is given as bytes. Unless `checked`, damaged values pass."""
    tensors: dict[str, LazyTensor] = {}
    without_checksum = []
    for name, metadata, offset, length in _entries(path):
        kind, checksum = TensorType((length,), "u8"), None
        if metadata.startswith(_PREFIX):
            fields = Fields.from_json(metadata.removeprefix(_PREFIX), f"{path}: the metadata of {name}")
            dtype, checksum = fields.get("dtype", str), fields.get("xxh3", str, None) if checked else None
            if dtype not in _OUR_NAMES:
                raise SourceError(f"{path}: {name} has the dtype {dtype}, which tank cannot read.")
            kind = TensorType(fields.get("shape", tuple[int, ...]), _OUR_NAMES[dtype])
        if kind.nbytes != length or not all(0 <= size < 2**40 for size in kind.shape):
            raise _damaged(path, f"{name} is {kind}, but has {length} bytes")
        if name in tensors:
            raise _damaged(path, f"it holds {name} twice")
        tensors[name] = LazyTensor(
            kind, functools.partial(_load, path, name, kind, offset, checksum, checked)
        )
        if checked and not checksum:
            without_checksum.append(unfinished.Extent(name, kind.shape, offset, offset + length))
    unfinished.refuse_zero_tail(path, without_checksum)
    return tensors


def _index(tensors: Mapping[str, LazyTensor], checksums: Mapping[str, str]) -> bytes:
    """Returns all that comes before the data. Its size does not depend on the checksums."""
    table, labels, offset = bytearray(), bytearray(), 0
    for name, lazy in tensors.items():
        kind = lazy.type
        about = {"type": "Tensor", "dtype": _TORCH_NAMES[kind.dtype], "shape": kind.shape}
        key, metadata = name.encode(), _PREFIX + json.dumps(about | {"xxh3": checksums[name]}).encode()
        places = (len(labels), len(key), len(labels) + len(key), len(metadata))
        entry = _ENTRY.pack(_ENTRY.size, _DATA, 0, *places, _DATA_ALIGNMENT, offset, kind.nbytes)
        table += _padded(entry, _TABLE_ALIGNMENT)
        labels += key + metadata
        offset += _rounded_up(kind.nbytes, _DATA_ALIGNMENT)
    table_at = _rounded_up(_HEADER.size, _TABLE_ALIGNMENT)
    labels_at = table_at + len(table)
    data_at = _rounded_up(labels_at + len(labels), _FILE_ALIGNMENT)
    segments = (table_at, len(table), labels_at, len(labels), data_at, offset)
    header = _HEADER.pack(MAGIC, 0, 0, _HEADER.size, 0, 0, len(tensors), *segments)
    return _padded(_padded(header, _TABLE_ALIGNMENT) + table + labels, _FILE_ALIGNMENT)


def _entries(path: Path) -> Iterator[tuple[str, bytes, int, int]]:
    """Yields the name, metadata, offset and length of each entry, all of them within the file."""
    header = read_start(path, _HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise _damaged(path, "it has no IRPA header")
    _, major, _, _, next_header, _, count, *segments = _HEADER.unpack(header)
    table_at, table_size, labels_at, labels_size, data_at, data_size = segments
    if major != 0:
        raise SourceError(f"{path} is in version {major} of the IRPA format. tank reads version 0.")
    if next_header:
        raise SourceError(f"{path} chains several archives. Repack it with iree-convert-parameters.")
    needed = max(table_at + table_size, labels_at + labels_size, data_at + data_size)
    if needed > path.stat().st_size:
        raise _damaged(path, f"its header calls for {needed} bytes, and it has {path.stat().st_size}")
    if count > _MOST_ENTRIES or table_size + labels_size > _LARGEST_INDEX:
        raise _damaged(path, "its index is absurdly large")
    with path.open("rb") as file:
        file.seek(table_at)
        table = file.read(table_size)
        file.seek(labels_at)
        labels = file.read(labels_size)

    def label(offset: int, length: int) -> bytes:
        if offset + length > labels_size or length > _LARGEST_LABEL:
            raise _damaged(path, "an entry's name or metadata is out of bounds")
        return labels[offset : offset + length]

    position = 0
    for _ in range(count):
        if position + _ENTRY.size > table_size:
            raise _damaged(path, "its table of entries ends early")
        size, kind, _, *places, _, offset, length = _ENTRY.unpack_from(table, position)
        if size < _ENTRY.size:
            raise _damaged(path, "an entry is too short")
        position += _rounded_up(size, _TABLE_ALIGNMENT)
        if kind == _SKIPPED:
            continue
        name = label(*places[:2]).decode(errors="replace")
        if kind != _DATA:
            raise SourceError(f"{path} does not hold the values of {name}: it is stripped or damaged.")
        if offset + length > data_size:
            raise _damaged(path, f"{name} lies outside the file")
        yield name, label(*places[2:]), data_at + offset, length


def _load(
    path: Path, name: str, kind: TensorType, offset: int, checksum: str | None, checked: bool
) -> Tensor:
    tensor = torch.empty(kind.shape, dtype=DTYPES[kind.dtype])
    data = streaming.bytes_of(tensor)
    try:
        with path.open("rb") as file:
            file.seek(offset)
            complete = file.readinto(data) == len(data)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
    if not complete or checksum not in (None, streaming.checksum(data)):
        raise _damaged(path, f"{name} does not match its checksum")
    if checked and not checksum:
        unfinished.refuse_holes(path, name, data, kind.shape, kind.itemsize)
    return tensor


def _rounded_up(size: int, alignment: int) -> int:
    return size + -size % alignment


def _padded(data: bytes, alignment: int) -> bytes:
    return data + bytes(-len(data) % alignment)


def _damaged(path: Path, problem: str) -> SourceError:
    return SourceError(f"{path} is truncated or damaged: {problem}. Copy or convert it again.")
