"""The pictures that a caller gives to `Model.chat`."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import RequestError
from ..media.picture import Picture
from ..media.reading import about, is_remote, read_data_url, read_file

if TYPE_CHECKING:
    from ..media.decoding import Encoded
    from ..text.chat.pictures import PicturePrompts

#: These are OpenAI's, transformers' and vLLM's types of part. Each has its picture under the same name.
_PART_TYPES = ("image_url", "image", "image_pil")


class CallersPictures:
    """Messages are checked as JSON, so this holds their paths and Pillow images meanwhile.

    A string is only ever a data URL. Messages from elsewhere then cannot name a local file.
    """

    def __init__(self, messages: Any) -> None:
        self._held: dict[str, Any] = {}
        #: The messages with a URL for each picture. What is malformed is left for the checks to refuse.
        self.messages = list(map(self._message, messages)) if isinstance(messages, list | tuple) else messages

    def prompt(
        self, prompts: PicturePrompts, text: str, urls: list[str], context: int
    ) -> tuple[list[int], list[Picture]]:
        """Returns the tokens of a rendered chat, and its pictures."""
        files, sizes = [], []
        for number, url in enumerate(urls):
            with about(self._name(number, url)):
                files.append(self._read(url))
                sizes.append(prompts.processor.size_of(files[-1]))
        tokens, placed = prompts.tokenize(text, sizes)
        if len(tokens) > context:
            raise RequestError(
                f"With its pictures the prompt has {len(tokens):,} tokens, and the context is {context:,}."
            )
        pictures: list[Picture] = []
        for number, starts in placed:
            with about(self._name(number, urls[number])):
                pictures += map(Picture, prompts.processor.tiles(files[number]), starts)
        return tokens, pictures

    def _message(self, message: Any) -> Any:
        if not (isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)):
            return message
        return {**message, "content": list(map(self._part, message["content"]))}

    def _part(self, part: Any) -> Any:
        picture = part
        if isinstance(part, Mapping) and part.get("type") in _PART_TYPES:
            picture = part.get(part["type"], part)
            picture = picture.get("url") if isinstance(picture, Mapping) else picture
        elif not _is_object(part):
            return part
        if _is_object(picture):
            self._held[key := secrets.token_hex()] = picture
            picture = key
        return {"type": "image_url", "image_url": picture}

    def _name(self, number: int, url: str) -> str:
        held = self._held.get(url)
        return os.fspath(held) if isinstance(held, os.PathLike) else f"Picture {number + 1}"

    def _read(self, url: str) -> Encoded:
        if (held := self._held.get(url)) is not None:
            return read_file(Path(held)) if isinstance(held, os.PathLike) else held
        if is_remote(url):
            raise RequestError("chat fetches nothing. Download it, and give a Path or a Pillow image.")
        if not url.lower().startswith("data:"):
            raise RequestError("a string must be a data URL. Give a file as a pathlib.Path.")
        return read_data_url(url)


def _is_object(value: Any) -> bool:
    """Whoever has a Pillow image has imported Pillow, and other callers need not wait for that."""
    pillow = sys.modules.get("PIL.Image")
    return isinstance(value, (os.PathLike, getattr(pillow, "Image", ())))
