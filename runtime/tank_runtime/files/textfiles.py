"""Text files as people save them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ..errors import SourceError, TankError

LARGEST_TEXT = 256 << 20
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, error: type[TankError] = SourceError) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def read_text(path: Path) -> str:
    """Reads a UTF-8, UTF-16 or UTF-32 file. Its lines are returned with LF endings."""
    try:
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            data = file.read(LARGEST_TEXT + 1)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > LARGEST_TEXT:
        raise SourceError(f"{path} is larger than {LARGEST_TEXT >> 20} MiB, the limit for a text file.")
    return decode_text(data, path)


def decode_text(data: bytes, path: Path) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise SourceError(f"{path} is not text: byte {error.start} is invalid. Save it as UTF-8.") from None
    if "\0" in text:
        raise SourceError(f"{path} holds NUL bytes: it is binary, or UTF-16 with no mark. Save it as UTF-8.")
    return re.sub("\r\n?", "\n", text)


def read_json_object(path: Path) -> dict[str, Any]:
    return parse_json_object(read_text(path), str(path))


def parse_json_object(text: str, where: str) -> dict[str, Any]:
    """Keys whose value is null are left out, as they mean the same as absent ones."""
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise SourceError(f"{where} does not hold a JSON object.")
    return {key: value for key, value in settings.items() if value is not None}
