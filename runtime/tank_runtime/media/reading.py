"""The bytes of a picture that a data URL or a file holds, and the limits on pictures."""

from __future__ import annotations

import binascii
import contextlib
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from ..errors import RequestError

MOST_BYTES = 32 << 20
MOST_PIXELS, LONGEST_SIDE = 80_000_000, 65_535
#: This counts the pictures of all messages in a conversation.
MOST_PICTURES = 256
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@contextlib.contextmanager
def about(name: str) -> Iterator[None]:
    """The errors in this folder speak of a picture as "it". This puts the picture's name before them."""
    try:
        yield
    except RequestError as error:
        if type(error) is not RequestError:  # A subclass carries more than a message.
            raise
        raise RequestError(f"{name}: {error}") from None


def is_remote(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def read_data_url(url: str) -> bytes:
    """The media type is not read, since clients often give the wrong one."""
    if not (header := _DATA_URL.match(url)):
        raise RequestError("it is not a data URL, such as data:image/png;base64,iVBOR...")
    try:
        text = urllib.parse.unquote_to_bytes(url[header.end() :])
        digits = text.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        data = binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        raise RequestError("its data is not valid base64.") from None
    return within_limit(data)


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return within_limit(file.read(MOST_BYTES + 1))
    except (OSError, ValueError) as error:
        raise RequestError(f"it cannot be read: {getattr(error, 'strerror', error)}.") from None


def within_limit(data: bytes) -> bytes:
    if len(data) > MOST_BYTES:
        raise RequestError(f"it has more than {MOST_BYTES >> 20} MiB. Send a smaller one.")
    return data
