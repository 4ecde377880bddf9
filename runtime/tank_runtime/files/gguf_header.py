"""The header of a GGUF file. `gguf.GGUFReader` takes seconds on a vocabulary, and trusts every size."""

from __future__ import annotations

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..errors import SourceError
from .textfiles import refuse_lfs_pointer

MAGIC = b"GGUF"
#: This gives the `struct` format of each of GGUF's scalar types, by the type's number.
_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
#: These limits are far above any real file's. They bound the time and memory spent on a damaged one.
_MOST_ENTRIES, _MOST_ITEMS, _MOST_BYTES = 2**15, 2**22, 2**27


class TensorEntry(NamedTuple):
    name: str
    #: The outermost dimension comes first.
    shape: tuple[int, ...]
    ggml_type: int
    #: The offset counts from the start of the tensors' data.
    offset: int


def is_gguf(path: Path) -> bool:
    """Tells by a file's name or its first bytes whether it is meant as GGUF."""
    if not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(4) == MAGIC:
            return True
    return path.suffix.lower() == ".gguf"


def read_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the keys of a file, with their values as numbers, strings and lists."""
    with _reading(path, string_lists=True) as reader:
        return reader.metadata()[0]


def read_header(path: Path) -> tuple[dict[str, Any], list[TensorEntry], int]:
    """Returns the metadata without its lists of strings, the tensors, and where the header ends."""
    with _reading(path, string_lists=False) as reader:
        metadata, tensors = reader.metadata()
        return metadata, [reader.tensor() for _ in range(tensors)], reader.file.tell()


def gguf_parts(path: Path) -> list[Path]:
    """Lists all parts of a split GGUF file, given the first. For any other file it returns that one."""
    match = re.fullmatch(r"(.*)-00001(-of-([0-9]{5})\.gguf)", path.name, re.IGNORECASE)
    if not match:
        return [path]
    return [path, *(path.with_name(f"{match[1]}-{n:05}{match[2]}") for n in range(2, int(match[3]) + 1))]


def damaged(path: str | os.PathLike[str], problem: str) -> SourceError:
    return SourceError(f"{path} is truncated or damaged: {problem}. Copy or download it again.")


@contextlib.contextmanager
def _reading(path: str | os.PathLike[str], string_lists: bool) -> Iterator[_Reader]:
    try:
        refuse_lfs_pointer(Path(path))
        with open(path, "rb") as file:
            yield _Reader(file, os.fspath(path), string_lists)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from None


class _Reader:
    def __init__(self, file: BinaryIO, path: str, string_lists: bool) -> None:
        self.file, self._path, self._string_lists = file, path, string_lists
        self._bytes_left, self._items_left = min(os.fstat(file.fileno()).st_size, _MOST_BYTES), _MOST_ITEMS

    def metadata(self) -> tuple[dict[str, Any], int]:
        """Returns the keys, and how many tensors follow them."""
        if self._take(4) != MAGIC:
            raise SourceError(f"{self._path} is not a GGUF file. Copy or download it again.")
        version, tensors, keys = struct.unpack("<IQQ", self._take(20))
        if version not in (2, 3):
            raise SourceError(f"{self._path} is not little-endian GGUF of version 2 or 3. Convert it again.")
        if max(tensors, keys) > _MOST_ENTRIES:
            raise damaged(self._path, f"it claims {tensors} tensors and {keys} keys")
        metadata = {self._name(): self._value(self._number(4)) for _ in range(keys)}
        if len(metadata) != keys:
            raise damaged(self._path, "a key appears twice")
        return metadata, tensors

    def tensor(self) -> TensorEntry:
        name, rank = self._name(), self._number(4)
        if not 1 <= rank <= 4:
            raise damaged(self._path, f"{name!r:.80} has {rank} dimensions")
        return TensorEntry(name, tuple(reversed(self._scalars("Q", rank))), self._number(4), self._number(8))

    def _name(self) -> str:
        try:
            return self._take(self._number(8)).decode()
        except UnicodeDecodeError:
            raise damaged(self._path, "a name is not UTF-8") from None

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._take(self._number(8)).decode(errors="replace")
        if kind != _ARRAY:
            return self._scalars(self._format(kind), 1)[0]
        kind, count = self._number(4), self._number(8)
        self._items_left -= count
        if self._items_left < 0:
            raise damaged(self._path, f"an array claims {count} items")
        if kind != _STRING:
            return self._scalars(self._format(kind), count)
        if self._string_lists:
            return [self._value(kind) for _ in range(count)]
        for _ in range(count):
            self._take(self._number(8))
        return f"a list of {count} strings"

    def _format(self, kind: int) -> str:
        if kind not in _FORMATS:
            raise damaged(self._path, f"a value has the type {kind}")
        return _FORMATS[kind]

    def _scalars(self, letter: str, count: int) -> list[Any]:
        form = struct.Struct(f"<{count}{letter}")
        return list(form.unpack(self._take(form.size)))

    def _number(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._bytes_left -= size
        if self._bytes_left < 0 or len(data := self.file.read(size)) < size:
            raise damaged(self._path, "the header is longer than the file allows")
        return data
