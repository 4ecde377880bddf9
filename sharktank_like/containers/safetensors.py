"""Safetensors files, read and written one tensor at a time.

The library writes only what is in memory, so the writer is ours. It lists the tensors in the file's metadata,
in their order and each with its checksum.
"""

from __future__ import annotations

import contextlib
import json
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tank_runtime.errors import SourceError

from ..fields import Fields, read_start
from ..tensors import LazyTensor, TensorType
from . import streaming, unfinished

_DTYPES = {
    "F32": "f32",
    "BF16": "bf16",
    "F16": "f16",
    "F8_E4M3": "fp8_fn",
    "F8_E4M3FNUZ": "fp8_fnuz",
    "U8": "u8",
    "I32": "i32",
}
_FILE_NAMES = {ours: theirs for theirs, ours in _DTYPES.items()} | {"i64": "I64"}
_CHECKSUMS = "tank.xxh3"


def write(path: Path, tensors: Mapping[str, LazyTensor], advance: Callable[[int], object]) -> None:
    """Calls `advance` with the size of each tensor that it has written."""
    entries: dict[str, Any] = {}
    end = 0
    # The format allows no gaps, so wider elements come first to stay aligned.
    for name in sorted(tensors, key=lambda name: -tensors[name].type.itemsize):
        kind, start = tensors[name].type, end
        end += kind.nbytes
        entries[name] = {"dtype": _FILE_NAMES[kind.dtype], "shape": kind.shape, "data_offsets": (start, end)}

    def header(checksums: Mapping[str, str]) -> bytes:
        text = json.dumps({"__metadata__": {"format": "pt", _CHECKSUMS: json.dumps(checksums)}} | entries)
        text += " " * (-len(text) % 8)
        return struct.pack("<Q", len(text)) + text.encode()

    data_at = len(header(dict.fromkeys(tensors, streaming.NO_CHECKSUM)))
    offsets = {name: data_at + entry["data_offsets"][0] for name, entry in entries.items()}
    with path.open("wb") as file:
        checksums = streaming.write_tensors(file, tensors, offsets, advance)
        file.seek(0)
        file.write(header(checksums))


def read(path: Path, checked: bool = True) -> dict[str, LazyTensor]:
    """A dtype that tank has no name for keeps the file's name, for the caller's error message."""
    read_start(path, 0)
    tensors = {}
    with _opened(path) as file:
        checksums = Fields.from_json((file.metadata() or {}).get(_CHECKSUMS, "{}"), f"{path}: {_CHECKSUMS}")
        for name in dict.fromkeys([*checksums.values, *file.keys()]):
            entry, checksum = file.get_slice(name), checksums.get(name, str, None) if checked else None
            kind = TensorType(tuple(entry.get_shape()), _DTYPES.get(entry.get_dtype(), entry.get_dtype()))
            tensors[name] = LazyTensor(kind, _Loader(path, name, checksum, checked))
    if checked and not checksums.values:
        unfinished.refuse_zero_tail(path, _extents(path))
    return tensors


def _extents(path: Path) -> list[unfinished.Extent]:
    """The library has validated the header, but it does not give the offsets."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return [
            unfinished.Extent(name, entry["shape"], *(file.tell() + at for at in entry["data_offsets"]))
            for name, entry in header.items()
        ]


@dataclass(eq=False)
class _Loader:
    """Checks a tensor only once, since one that holds all of a layer's experts is loaded for each of them."""

    path: Path
    name: str
    checksum: str | None
    needs_check: bool

    def __call__(self) -> Tensor:
        # Each tensor gets its own mapping, so that its pages leave memory when the tensor does.
        with _opened(self.path) as file:
            tensor = file.get_tensor(self.name)
        if self.needs_check:
            self._check(tensor)
            self.needs_check = False
        return tensor

    def _check(self, tensor: Tensor) -> None:
        data = streaming.bytes_of(tensor)
        if not self.checksum:
            unfinished.refuse_holes(self.path, self.name, data, tensor.shape, tensor.itemsize)
        elif self.checksum != streaming.checksum(data):
            raise SourceError(
                f"{self.path} is damaged: {self.name} does not match its checksum. Copy or convert it again."
            )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as raw:
            # The library takes only UTF-8, and a name that was written in another encoding is not printable.
            name = path if str(path).isprintable() else f"/dev/fd/{raw.fileno()}"
            with safe_open(name, framework="pt") as file:
                yield file
    except (SafetensorError, OSError) as error:
        raise SourceError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error
