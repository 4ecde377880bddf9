"""Safetensors files, read one tensor at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tank_runtime.errors import SourceError

from ..checkpoint import LazyTensor
from ..fields import read_start
from ..tensors import TensorType

_DTYPES = {"F32": "f32", "BF16": "bf16", "F16": "f16", "F8_E4M3": "fp8_fn", "U8": "u8"}


def read(path: Path) -> dict[str, LazyTensor]:
    """A dtype that tank has no name for keeps the file's name, for the caller's error message."""
    read_start(path, 0)
    tensors = {}
    with _opened(path) as file:
        for name in file.keys():  # noqa: SIM118
            entry = file.get_slice(name)
            kind = TensorType(tuple(entry.get_shape()), _DTYPES.get(entry.get_dtype(), entry.get_dtype()))
            tensors[name] = LazyTensor(kind, functools.partial(_load, path, name))
    return tensors


def _load(path: Path, name: str) -> Tensor:
    # A mapping for each tensor: pages that were read leave memory with the tensor, not with the file.
    with _opened(path) as file:
        return file.get_tensor(name)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise SourceError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error
