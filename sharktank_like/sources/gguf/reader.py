"""The settings and tensors of a GGUF file, whole or split. The `gguf` package widens the rarer types."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from tank_runtime.errors import SourceError
from tank_runtime.files.gguf_header import MAGIC, TensorEntry, damaged, gguf_parts, read_header

from ...containers import unfinished
from ...fields import Fields, read_start
from ...formats import GGUF_BLOCKS, WeightFormat
from ...formats.grouped import TILE
from ...tensors import DTYPES, LazyTensor, TensorType
from ..packed import Packed

_WIDE = {GgmlType.F32: "f32", GgmlType.F16: "f16", GgmlType.BF16: "bf16"}


@dataclass(frozen=True)
class Stored:
    """A tensor as it lies in a file."""

    path: Path
    name: str
    kind: GgmlType
    shape: tuple[int, ...]
    offset: int
    #: If `run` is not 0, the file holds that many rows of this tensor and of another in turns, as it does for
    #: the gate and up of experts. `first` is then the number of the row at which this slice starts.
    run: int = 0
    first: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))

    @property
    def is_packed(self) -> bool:
        return self.kind not in _WIDE

    @property
    def stays_packed(self) -> bool:
        return len(self.shape) == 2 and self.kind.name.lower() in GGUF_BLOCKS

    def packed(self) -> Packed:
        block = GGUF_BLOCKS[self.kind.name.lower()]

        def raw(span: slice) -> Tensor:
            count = span.stop - span.start
            return torch.from_numpy(self.rows(span.start, count)._bytes()).view(count, -1)

        form, where = WeightFormat.in_groups(block.storage.name), f"{self.path}: {self.name}"
        matrix = Packed.of(
            self.shape, form, lambda s: block.codes(raw(s)), lambda s: block.factors(raw(s)), where
        )
        return replace(matrix, step=TILE * max(1, 2**20 // (TILE * self.shape[1])))

    def rows(self, start: int, count: int) -> Stored:
        if self.run:
            return replace(self, shape=(count, *self.shape[1:]), first=self.first + start)
        offset = self.offset + self.nbytes // self.shape[0] * start
        return replace(self, shape=(count, *self.shape[1:]), offset=offset)

    def halves(self) -> list[Stored]:
        """Returns the first and the second half of each expert's rows as two matrices."""
        experts, rows, inputs = self.shape
        first = replace(self, shape=(experts * rows // 2, inputs), run=rows // 2)
        return [first, replace(first, offset=self.offset + first.nbytes // experts)]

    def lazy(self, dtype: str) -> LazyTensor:
        """Returns the tensor in its own type if that is unquantized, and otherwise unpacked to `dtype`."""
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
        if self.run:
            end = self.first + self.shape[0]
            cuts = [self.first, *range((self.first // self.run + 1) * self.run, end, self.run), end]
            plain = replace(self, run=0)
            spans = ((start + start // self.run * self.run, stop - start) for start, stop in pairwise(cuts))
            return np.concatenate([plain.rows(*span)._bytes() for span in spans])
        try:
            data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        except OSError as error:
            raise SourceError(f"Cannot read {self.path}: {error.strerror}.") from error
        if len(data) < self.nbytes:
            raise damaged(self.path, f"it ends within {self.name}")
        itemsize = 1 if self.is_packed else DTYPES[_WIDE[self.kind]].itemsize
        unfinished.refuse_holes(self.path, self.name, data.data, self.shape, itemsize)
        return data


def read(path: Path) -> tuple[Fields, dict[str, Stored]]:
    """Returns the metadata, without its lists of strings, and the tensors of every part."""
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
    """Like `read`, but for one file of a split model."""
    if read_start(path, 4) != MAGIC:
        raise SourceError(f"{path} is not a GGUF file. Copy or download it again.")
    values, listed, end = read_header(path)
    metadata, size = Fields(values, str(path)), path.stat().st_size
    entries = [_stored(path, entry) for entry in listed]
    alignment = metadata.get("general.alignment", int, gguf.GGUF_DEFAULT_ALIGNMENT)
    if alignment < 1 or alignment & (alignment - 1):
        raise metadata.error("general.alignment", "must be a power of two")
    start, tensors = end + -end % alignment, {}
    for entry in sorted(entries, key=lambda entry: entry.offset):
        if entry.name in tensors or entry.offset % alignment or start + entry.offset < end:
            raise damaged(path, f"{entry.name} is repeated or out of place")
        tensors[entry.name] = replace(entry, offset=start + entry.offset)
        if (end := start + entry.offset + entry.nbytes) > size:
            raise damaged(path, f"it ends before {entry.name} does")
    extents = [unfinished.Extent(t.name, t.shape, t.offset, t.offset + t.nbytes) for t in tensors.values()]
    unfinished.refuse_zero_tail(path, extents)
    return metadata, tensors


def _stored(path: Path, entry: TensorEntry) -> Stored:
    name, shape, number, offset = entry
    kind = next((kind for kind in GgmlType if kind == number), None)
    if kind is None or not _can_unpack(kind):
        label = number if kind is None else kind.name
        raise SourceError(
            f"{path}: {name:.80} has the type {label}, which the gguf package cannot unpack. "
            "Upgrade that package, or use a file of another type."
        )
    if not min(shape) or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        raise damaged(path, f"{name:.80} cannot be {list(shape)} in {kind.name}")
    return Stored(path, name, kind, shape, offset)


@functools.cache
def _can_unpack(kind: GgmlType) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True
