"""Folders for unfinished work, which go away however the process ends."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

#: A scratch folder that holds this name has the only copy of something, and stays.
PRECIOUS = "precious"
_JANITOR = Path(__file__).with_name("janitor.py")


def check_disk_errors(log: bytes) -> None:
    """A compiler that could not write its files has not found a fault in the program."""
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if os.strerror(code).encode() in log:
            raise OSError(code, f"{os.strerror(code)}, there or in {tempfile.gettempdir()}")


@contextlib.contextmanager
def scratch_folder(prefix: str = "tank-", parent: Path | None = None) -> Iterator[Path]:
    """A new folder, by default among the system's temporary files."""
    folder, janitor = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute(), None
    try:
        janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", _JANITOR, folder, PRECIOUS],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        yield folder
    finally:
        if not (folder / PRECIOUS).exists():
            shutil.rmtree(folder, ignore_errors=True)
        if janitor:
            janitor.kill()
            janitor.communicate()
