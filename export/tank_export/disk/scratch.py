"""Folders for unfinished work, which go away however the process ends."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

#: A scratch folder that holds this name has the only copy of something, and stays.
PRECIOUS = "precious"
#: A shell waits until its input closes, which happens even if tank is killed for lack of memory, and then
#: removes the folder. It tries again because a compiler that outlived tank may still be writing there.
_CLEAN_UP = f"""
read _
for attempt in 1 2 3 4 5; do
    [ -e "$1/{PRECIOUS}" ] || rm -rf -- "$1"
    [ -e "$1" ] && sleep 1
done
"""


def check_disk_errors(log: bytes) -> None:
    """A compiler that could not write its files has not found a fault in the program."""
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if os.strerror(code).encode() in log:
            raise OSError(code, f"{os.strerror(code)}, there or in {tempfile.gettempdir()}")


@contextlib.contextmanager
def scratch_folder(prefix: str = "tank-", parent: Path | None = None) -> Iterator[Path]:
    """Yields a new folder, by default among the system's temporary files."""
    folder, cleaner = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute(), None
    try:
        # Windows has no such shell, so there a process that is killed leaves the folder behind.
        if os.name == "posix":
            cleaner = subprocess.Popen(
                ["/bin/sh", "-c", _CLEAN_UP, "tank-clean-up", folder],
                env={"PATH": os.defpath},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        yield folder
    finally:
        if not (folder / PRECIOUS).exists():
            shutil.rmtree(folder, ignore_errors=True)
        if cleaner:
            cleaner.kill()
            cleaner.communicate()
