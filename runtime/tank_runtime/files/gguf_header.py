"""The metadata of a GGUF file. `gguf.GGUFReader` takes seconds on a vocabulary, and trusts every size."""

from __future__ import annotations

import contextlib
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import SourceError
from .textfiles import refuse_lfs_pointer

_MAGIC = b"GGUF"
#: The format of each scalar type, by its number.
_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
#: Far above any real file's, these bound the time and memory spent on a damaged one.
_MOST_KEYS, _MOST_ITEMS, _MOST_BYTES = 2**15, 2**22, 2**27


def is_gguf(path: Path) -> bool:
    """Whether a file is meant as GGUF, by its name or its first bytes."""
    if not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(4) == _MAGIC:
            return True
    return path.suffix.lower() == ".gguf"


def read_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The keys of a file, with their values as numbers, strings and lists."""
    try:
        refuse_lfs_pointer(Path(path))
        with open(path, "rb") as file:
            return _Reader(file, os.fspath(path)).metadata()
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from None


class _Reader:
    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path, self._size = file, path, os.fstat(file.fileno()).st_size
        self._bytes_left, self._items_left = min(self._size, _MOST_BYTES), _MOST_ITEMS

    def metadata(self) -> dict[str, Any]:
        if self._take(4) != _MAGIC:
            raise SourceError(f"{self._path} is not a GGUF file. Copy or download it again.")
        version, _, keys = struct.unpack("<IQQ", self._take(20))
        if version not in (2, 3):
            raise SourceError(f"{self._path} is not little-endian GGUF of version 2 or 3. Convert it again.")
        if keys > _MOST_KEYS:
            raise self._damaged(f"it claims {keys} keys")
        metadata = {self._name(): self._value(self._number(4)) for _ in range(keys)}
        if len(metadata) != keys:
            raise self._damaged("a key appears twice")
        return metadata

    def _name(self) -> str:
        try:
            return self._take(self._number(8)).decode()
        except UnicodeDecodeError:
            raise self._damaged("a name is not UTF-8") from None

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._take(self._number(8)).decode(errors="replace")
        if kind != _ARRAY:
            return self._scalars(self._format(kind), 1)[0]
        kind, count = self._number(4), self._number(8)
        self._items_left -= count
        if self._items_left < 0:
            raise self._damaged(f"an array claims {count} items")
        if kind == _STRING:
            return [self._value(kind) for _ in range(count)]
        return self._scalars(self._format(kind), count)

    def _format(self, kind: int) -> str:
        if kind not in _FORMATS:
            raise self._damaged(f"a value has the type {kind}")
        return _FORMATS[kind]

    def _scalars(self, letter: str, count: int) -> list[Any]:
        form = struct.Struct(f"<{count}{letter}")
        return list(form.unpack(self._take(form.size)))

    def _number(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._bytes_left -= size
        if self._bytes_left < 0 or len(data := self._file.read(size)) < size:
            raise self._damaged("the header is longer than the file allows")
        return data

    def _damaged(self, problem: str) -> SourceError:
        return SourceError(f"{self._path} is truncated or damaged: {problem}. Copy or download it again.")
