"""A file's bytes in memory, which stay as they are whatever is then done to the file.

A plain mapping follows the file: `cp` over it kills the process with SIGBUS, or changes the weights. With a
lease, Linux holds a writer back until the pages have been moved, at the same addresses, to private memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..bundle.folder import stamp
from ..errors import BundleError

_POLL_SECONDS = 0.1
_CHUNK_BYTES = 64 << 20
_MAP_FIXED, _MREMAP_MAYMOVE_FIXED = 0x10, 3
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if sys.platform == "linux" else 0

if sys.platform == "linux":
    import fcntl


class Snapshot(mmap.mmap):
    #: Why the bytes could not be kept. They then read as zeros.
    failure: str | None = None

    def check(self) -> None:
        """Call this after reading the bytes, and before using what was computed from them."""
        if self.failure:
            raise BundleError(self.failure)


def snapshot(path: Path) -> Snapshot:
    """Maps the file. It is read instead where no lease can be had, as for another user's file."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        if not _lease(file):
            memory = Snapshot(-1, os.fstat(file.fileno()).st_size, access=mmap.ACCESS_COPY)
            file.readinto(memory)
            return memory
        memory = Snapshot(file.fileno(), 0, access=mmap.ACCESS_READ)
        arguments = (path, file, stamp(file.fileno()), weakref.ref(memory))
        threading.Thread(target=_watch, args=arguments, name="tank-lease", daemon=True).start()
        stack.pop_all()
        return memory


def _lease(file: BinaryIO) -> bool:
    if sys.platform != "linux":
        return False
    try:
        # A writer is announced by a signal. This one, unlike the default, is ignored.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def _watch(path: Path, file: BinaryIO, before: tuple[int, ...], mapped: weakref.ref[Snapshot]) -> None:
    with file:
        while mapped() is not None and fcntl.fcntl(file, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            time.sleep(_POLL_SECONDS)
        if (memory := mapped()) is not None:
            try:
                _make_private(memory, file, before)
            except OSError as error:
                memory.failure = f"{path} was overwritten while it was in use, and {error}. Load it again."
                # Kernels may be reading it. Pages of zeros take no memory, and unlike the file's never fault.
                _libc().mmap(_address(memory), len(memory), mmap.PROT_READ, _PRIVATE | _MAP_FIXED, -1, 0)
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _libc() -> ctypes.CDLL:
    libc, pointer, size, integer = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_long]
    libc.mremap.argtypes = [pointer, size, size, integer, pointer]
    libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t
    return libc


def _address(memory: mmap.mmap) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def _make_private(memory: mmap.mmap, file: BinaryIO, before: tuple[int, ...]) -> None:
    """Each chunk is swapped in one step, so kernels go on reading meanwhile."""
    libc, address = _libc(), _address(memory)
    for start in range(0, len(memory), _CHUNK_BYTES):
        count = min(_CHUNK_BYTES, len(memory) - start)
        copy = libc.mmap(None, count, mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATE, -1, 0)
        if copy == -1:
            raise OSError("there is no memory for a copy")
        read = os.preadv(file.fileno(), [(ctypes.c_char * count).from_address(copy)], start)
        # Linux lets the writer go on after /proc/sys/fs/lease-break-time.
        if read != count or stamp(file.fileno()) != before:
            raise OSError("it changed before a copy was made")
        if libc.mremap(copy, count, count, _MREMAP_MAYMOVE_FIXED, address + start) == -1:
            raise OSError("there is no memory for a copy")
