"""The settings and tensors of a GGUF file, whole or split. The `gguf` package unpacks the values.

The header is read here, as `gguf.GGUFReader` takes seconds on a vocabulary and trusts every size.
"""

from __future__ import annotations

import functools
import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from gguf import GGUFValueType as ValueType
from torch import Tensor

from tank_runtime.errors import SourceError

from ..checkpoint import LazyTensor
from ..fields import Fields, read_start
from ..locate import gguf_parts
from ..tensors import DTYPES, TensorType

MAGIC = b"GGUF"
_WIDE = {GgmlType.F32: "f32", GgmlType.F16: "f16", GgmlType.BF16: "bf16"}
#: Far above any real file's, these bound the work on a damaged one.
_MOST_ENTRIES, _MOST_ITEMS, _MOST_BYTES = 2**15, 2**22, 2**27


@dataclass(frozen=True)
class Stored:
    """A tensor as it lies in a file."""

    path: Path
    name: str
    kind: GgmlType
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))

    @property
    def is_packed(self) -> bool:
        return self.kind not in _WIDE

    def rows(self, start: int, count: int) -> Stored:
        offset = self.offset + self.nbytes // self.shape[0] * start
        return replace(self, shape=(count, *self.shape[1:]), offset=offset)

    def lazy(self, dtype: str) -> LazyTensor:
        """In its own type if that is wide, and else unpacked to `dtype`."""
        dtype = _WIDE.get(self.kind, dtype)
        return LazyTensor(TensorType(self.shape, dtype), functools.partial(self._load, dtype))

    def _load(self, dtype: str) -> Tensor:
        if not self.is_packed:
            return torch.from_numpy(self._bytes()).view(DTYPES[dtype]).view(self.shape)
        values = torch.empty(self.shape, dtype=DTYPES[dtype])
        step = max(1, 2**20 // self.shape[-1]) if len(self.shape) > 1 else len(values)
        for start in range(0, len(values), step):
            part = values[start : start + step]
            with np.errstate(all="ignore"):
                exact = gguf.dequantize(self.rows(start, len(part))._bytes(), self.kind)
            if not np.isfinite(exact).all():
                raise SourceError(f"{self.path} is damaged: {self.name} holds NaN or infinity.")
            if np.abs(exact).max() > torch.finfo(values.dtype).max:
                raise SourceError(f"{self.path}: {self.name} is too large for {dtype}. Use --dtype f32.")
            part.copy_(torch.from_numpy(exact).view(part.shape))
        return values

    def _bytes(self) -> np.ndarray:
        try:
            data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        except OSError as error:
            raise SourceError(f"Cannot read {self.path}: {error.strerror}.") from error
        if len(data) < self.nbytes:
            raise _damaged(self.path, f"it ends within {self.name}")
        return data


def read(path: Path) -> tuple[Fields, dict[str, Stored]]:
    """The metadata, without its lists of strings, and the tensors of every part."""
    metadata, tensors = read_part(path)
    count = metadata.get("split.count", int, 0) or 1
    if metadata.get("split.no", int, 0):
        raise SourceError(f"{path} is a later part of a split file. Give the first part.")
    parts = gguf_parts(path) if count > 1 else [path]
    if len(parts) != count:
        raise SourceError(f"{path} is one of {count} parts, so name it NAME-00001-of-{count:05}.gguf.")
    for number, part in enumerate(parts[1:], 1):
        about, more = read_part(part)
        if (about.get("split.no", int), about.get("split.count", int)) != (number, count):
            raise SourceError(f"{part} is not part {number + 1} of {count}, as its name says.")
        if repeated := tensors.keys() & more.keys():
            raise SourceError(f"{part} repeats the tensor {min(repeated)} of another part.")
        tensors |= more
    if count > 1 and metadata.get("split.tensors.count", int, len(tensors)) != len(tensors):
        raise metadata.error("split.tensors.count", f"differs from the {len(tensors)} tensors in the parts")
    return metadata, tensors


def read_part(path: Path) -> tuple[Fields, dict[str, Stored]]:
    """As `read`, for one file alone."""
    if read_start(path, 4) != MAGIC:
        raise SourceError(f"{path} is not a GGUF file. Copy or download it again.")
    size = path.stat().st_size
    with path.open("rb") as file:
        metadata, entries = _Header(file, path, size).read()
        end = file.tell()
    alignment = metadata.get("general.alignment", int, gguf.GGUF_DEFAULT_ALIGNMENT)
    if alignment < 1 or alignment & (alignment - 1):
        raise metadata.error("general.alignment", "must be a power of two")
    start, tensors = end + -end % alignment, {}
    for entry in sorted(entries, key=lambda entry: entry.offset):
        if entry.name in tensors or entry.offset % alignment or start + entry.offset < end:
            raise _damaged(path, f"{entry.name} is repeated or out of place")
        tensors[entry.name] = replace(entry, offset=start + entry.offset)
        if (end := start + entry.offset + entry.nbytes) > size:
            raise _damaged(path, f"it ends before {entry.name} does")
    return metadata, tensors


class _Header:
    def __init__(self, file: BinaryIO, path: Path, size: int) -> None:
        self._file, self._path = file, path
        self._bytes_left, self._items_left = min(size, _MOST_BYTES), _MOST_ITEMS

    def read(self) -> tuple[Fields, list[Stored]]:
        _, version, tensors, keys = struct.unpack("<IIQQ", self._take(24))
        if version not in (2, 3):
            raise SourceError(f"{self._path} is not little-endian GGUF of version 2 or 3. Convert it again.")
        if max(tensors, keys) > _MOST_ENTRIES:
            raise _damaged(self._path, f"its header claims {tensors} tensors and {keys} settings")
        metadata = {self._name(): self._value(self._number(4)) for _ in range(keys)}
        if len(metadata) != keys:
            raise _damaged(self._path, "its header repeats a setting")
        return Fields(metadata, str(self._path)), [self._tensor() for _ in range(tensors)]

    def _tensor(self) -> Stored:
        name, rank = self._name(), self._number(4)
        if not 1 <= rank <= 4:
            raise _damaged(self._path, f"{name!r:.80} has {rank} dimensions")
        shape = tuple(reversed([self._number(8) for _ in range(rank)]))
        number, offset = self._number(4), self._number(8)
        kind = next((kind for kind in GgmlType if kind == number), None)
        if kind is None or not _can_unpack(kind):
            label = number if kind is None else kind.name
            raise SourceError(
                f"{self._path}: {name:.80} has the type {label}, which the gguf package cannot unpack. "
                "Upgrade that package, or use a file of another type."
            )
        if not min(shape) or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise _damaged(self._path, f"{name:.80} cannot be {list(shape)} in {kind.name}")
        return Stored(self._path, name, kind, shape, offset)

    def _value(self, kind: int) -> Any:
        if kind != ValueType.ARRAY:
            return self._string() if kind == ValueType.STRING else self._scalars(kind, 1)[0]
        kind, count = self._number(4), self._number(8)
        self._items_left -= count
        if self._items_left < 0:
            raise _damaged(self._path, f"its header claims a list of {count} items")
        if kind != ValueType.STRING:
            return self._scalars(kind, count)
        for _ in range(count):
            self._take(self._number(8))
        return f"a list of {count} strings"

    def _scalars(self, kind: int, count: int) -> list[Any]:
        scalars: dict[Any, Any] = gguf.GGUFReader.gguf_scalar_to_np
        if kind not in scalars:
            raise _damaged(self._path, f"its header has a value of the unknown type {kind}")
        dtype = np.dtype(scalars[kind])
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _name(self) -> str:
        if "\ufffd" in (name := self._string()):
            raise _damaged(self._path, f"the name {name!r:.80} is not UTF-8")
        return name

    def _string(self) -> str:
        return self._take(self._number(8)).decode(errors="replace")

    def _number(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._bytes_left -= size
        if self._bytes_left < 0 or len(data := self._file.read(size)) < size:
            raise _damaged(self._path, "its header is longer than it can be")
        return data


@functools.cache
def _can_unpack(kind: GgmlType) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _damaged(path: Path, problem: str) -> SourceError:
    return SourceError(f"{path} is truncated or damaged: {problem}. Copy or download it again.")
