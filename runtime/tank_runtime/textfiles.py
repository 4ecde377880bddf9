"""Text files as people save them."""

from __future__ import annotations

import codecs
from pathlib import Path

from .errors import SourceError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, or of a UTF-16 or UTF-32 one with a byte order mark. CRLF becomes LF."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith(b"version https://git-lfs"):
        raise SourceError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise SourceError(f"{path} is not text: byte {error.start} is invalid. Save it as UTF-8.") from None
    if "\0" in text:
        raise SourceError(f"{path} holds NUL bytes: it is binary, or UTF-16 with no mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n")
