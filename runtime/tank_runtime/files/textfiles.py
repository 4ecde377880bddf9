"""Text files as people save them."""

from __future__ import annotations

import json
import re
from pathlib import Path

from ..errors import SourceError, TankError

LARGEST_TEXT = 256 << 20
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, error: type[TankError] = SourceError) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file. Lines end in LF."""
    try:
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            data = file.read(LARGEST_TEXT + 1)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > LARGEST_TEXT:
        raise SourceError(f"{path} is larger than {LARGEST_TEXT >> 20} MiB, the limit for a text file.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise SourceError(f"{path} is not text: byte {error.start} is invalid. Save it as UTF-8.") from None
    if "\0" in text:
        raise SourceError(f"{path} holds NUL bytes: it is binary, or UTF-16 with no mark. Save it as UTF-8.")
    return re.sub("\r\n?", "\n", text)
