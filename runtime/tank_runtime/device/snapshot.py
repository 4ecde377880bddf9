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

_POLL_SECONDS = 0.1
_CHUNK_BYTES = 64 << 20
_MREMAP_MAYMOVE_FIXED = 3

if sys.platform == "linux":
    import fcntl


def snapshot(path: Path) -> mmap.mmap:
    """Maps the file. It is read instead where no lease can be had, as for another user's file."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        if not _lease(file):
            memory = mmap.mmap(-1, os.fstat(file.fileno()).st_size, access=mmap.ACCESS_COPY)
            file.readinto(memory)
            return memory
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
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


def _watch(path: Path, file: BinaryIO, before: tuple[int, ...], mapped: weakref.ref[mmap.mmap]) -> None:
    with file:
        while mapped() is not None and fcntl.fcntl(file, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            time.sleep(_POLL_SECONDS)
        if (memory := mapped()) is not None:
            try:
                _make_private(memory, file, before)
            except OSError as error:
                message = f"{path} is being overwritten while it is in use, and {error}. Start again."
                print(f"tank: {message}", file=sys.stderr, flush=True)
                os._exit(2)  # Other threads are reading it, and cannot be made to raise.
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _make_private(memory: mmap.mmap, file: BinaryIO, before: tuple[int, ...]) -> None:
    """Each chunk is swapped in one step, so kernels go on reading meanwhile."""
    libc, pointer, size, integer = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_long]
    libc.mremap.argtypes = [pointer, size, size, integer, pointer]
    libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t
    address, access = np.frombuffer(memory, np.uint8).ctypes.data, mmap.PROT_READ | mmap.PROT_WRITE
    for start in range(0, len(memory), _CHUNK_BYTES):
        count = min(_CHUNK_BYTES, len(memory) - start)
        copy = libc.mmap(None, count, access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if copy == -1:
            raise OSError("there is no memory for a copy")
        read = os.preadv(file.fileno(), [(ctypes.c_char * count).from_address(copy)], start)
        # Linux lets the writer go on after /proc/sys/fs/lease-break-time.
        if read != count or stamp(file.fileno()) != before:
            raise OSError("it changed before a copy was made")
        if libc.mremap(copy, count, count, _MREMAP_MAYMOVE_FIXED, address + start) == -1:
            raise OSError("there is no memory for a copy")
