"""What a plan says of a request's pictures. Planning reads only their headers, which decide their tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ...errors import TankError
from ...media.reading import about, is_remote, read_data_url
from ...text.chat.pictures import PicturePrompts


class PlannedPicture(NamedTuple):
    #: Errors call it this.
    name: str
    file: bytes
    digest: bytes
    #: Where the tokens of each tile begin in the prompt.
    starts: list[int]
    #: The size of all its tiles, once it is decoded.
    decoded_bytes: int


class NotFetched(TankError):
    """A worker must not wait for a host. So the server fetches these URLs, and asks for the plan again."""

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__(names)
        #: What errors call the picture at each URL.
        self.names = names


def plan_pictures(
    prompts: PicturePrompts, text: str, urls: list[str], fetched: Mapping[str, bytes], owner: Hashable | None
) -> tuple[list[int], list[PlannedPicture]]:
    """Returns the tokens of a rendered chat, and its pictures in their order there."""
    names = [f"Picture {number + 1}" for number in range(len(urls))]
    named = list(zip(urls, names, strict=True))
    if missing := {url: name for url, name in named if is_remote(url) and url not in fetched}:
        raise NotFetched(missing)
    files, sizes = [], []
    for url, name in named:
        with about(name):
            files.append(fetched[url] if is_remote(url) else read_data_url(url))
            sizes.append(prompts.processor.size_of(files[-1]))
    tokens, placed = prompts.tokenize(text, sizes, owner)
    planned = []
    for number, starts in placed:
        pixels = sum(width * height for width, height in prompts.processor.tile_sizes(sizes[number]))
        digest = hashlib.sha256(files[number]).digest()
        planned.append(PlannedPicture(names[number], files[number], digest, starts, 3 * pixels))
    return tokens, planned
