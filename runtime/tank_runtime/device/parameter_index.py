"""Indexes of parameters, which lend their memory to IREE.

IREE's binding would keep the Python object that owns the memory, and release it without the GIL. Its last
holder can be a worker thread that has just finished a step, and then the process crashes. So IREE only learns
addresses, and an `Index` must outlive the work that reads them.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from ..bundle.manifest import Parameter
from ..errors import BundleError
from ..files.textfiles import refuse_lfs_pointer
from .hal import Guard
from .snapshot import snapshot


class Index(rt.ParameterIndex):
    #: The bytes of each parameter. Unlike an entry's `file_view`, these keep their memory alive.
    buffers: Mapping[str, Any]


@functools.cache
def _handle_at(address: int, size: int) -> Any:
    """A handle owns no memory. It is kept for good, so that IREE is never its last holder."""
    return rt.FileHandle.wrap_memory((ctypes.c_char * size).from_address(address))


def _handle(memory: Any) -> Any:
    raw = np.frombuffer(memory, np.uint8)
    return _handle_at(raw.ctypes.data, raw.size)


def index_of(buffers: Mapping[str, Any]) -> Index:
    index = Index()
    index.buffers = dict(buffers)
    for name, raw in buffers.items():
        index.add_from_file_handle(name, _handle(raw), raw.nbytes)
    return index


def read_index(path: Path, parameters: Mapping[str, Parameter], guards: list[Guard] | None = None) -> Index:
    """A program that goes on reading them in place gives `guards`, and gets a snapshot with its check."""
    if not path.exists():
        raise BundleError(
            f"{path.parent} has no weights. Build it from a checkpoint, or time it with --random-weights."
        )
    refuse_lfs_pointer(path, BundleError)
    index = Index()
    try:
        if guards is not None and path.stat().st_size:
            guards.append((memory := snapshot(path)).check)
            index.load_from_file_handle(_handle(memory), "irpa")
            whole = memoryview(memory)
            index.buffers = {
                name: whole[each.file_storage[1] :][: each.length] for name, each in index.items()
            }
        else:
            with path.open("rb") as file:
                # IREE takes only UTF-8, and a name that was written in another encoding is not printable.
                spelled = str(path) if str(path).isprintable() else f"/dev/fd/{file.fileno()}"
                index.load(spelled, format="irpa")
            index.buffers = {name: entry.file_view for name, entry in index.items()}
    except (RuntimeError, ValueError, IndexError):
        raise BundleError(f"{path} is damaged. Copy the bundle again, or rebuild it.") from None
    for name, parameter in parameters.items():
        if name not in index.buffers or index.buffers[name].nbytes != parameter.nbytes:
            raise BundleError(
                f"{path} lacks the tensor {name} of {parameter.nbytes} bytes that the program reads."
            )
    return index
