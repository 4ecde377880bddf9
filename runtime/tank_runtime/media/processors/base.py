"""What the families' processors share."""

from __future__ import annotations

import abc
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...bundle.tower import Tower
from ...errors import SourceError
from ..decoding import Encoded, Size, decode, upright_size

#: These settings change the pixels, and tank supports only the value given here.
_FOLLOWED = {"do_resize": True, "do_center_crop": False, "do_pan_and_scan": False}


class Processor(abc.ABC):
    """Gives the pixels and the tokens that transformers' processor does, with Pillow as its backend.

    A picture becomes *tiles*, each of which is one pass of the tower. Most families have only one.
    """

    default_filter: ClassVar[Image.Resampling] = Image.Resampling.BICUBIC
    #: A chat template writes this for a picture. With None, it writes the tower's own token.
    placeholder: ClassVar[str | None] = None
    #: The template writes these before and after the placeholder.
    frame: ClassVar[tuple[str, str]] = ("", "")
    #: The vocabulary must have these, besides the tower's own token.
    special_tokens: ClassVar[tuple[str, ...]] = ()

    def __init__(self, tower: Tower) -> None:
        self.tower, self.side = tower, tower.token_side
        for key, followed in _FOLLOWED.items():
            if tower.processor.get(key) not in (None, followed):
                self._refuse(key, tower.processor[key])
        if (number := tower.processor.get("resample")) not in (None, *Image.Resampling):
            self._refuse("resample", number)
        self._filter = self.default_filter if number is None else Image.Resampling(number)

    @abc.abstractmethod
    def tile_sizes(self, size: Size) -> list[Size]:
        """The sizes of the tiles of an upright picture, in the prompt's order."""

    @abc.abstractmethod
    def text(self, size: Size, token: str) -> str:
        """What replaces the placeholder. `token` is the text of the tower's token."""

    def size_of(self, picture: Encoded) -> Size:
        """Returns the upright size. It refuses, before any decoding, a picture that the model cannot take."""
        size = upright_size(picture)
        self.tile_sizes(size)
        return size

    def tiles(self, picture: Encoded) -> list[NDArray[np.uint8]]:
        return list(map(np.asarray, self._cut(decode(picture))))

    def token_counts(self, size: Size) -> list[int]:
        return [width * height // self.side**2 for width, height in self.tile_sizes(size)]

    def _cut(self, image: Image.Image) -> list[Image.Image]:
        return [image.resize(size, self._filter) for size in self.tile_sizes(image.size)]

    def _count(self, path: str, default: int) -> int:
        """Returns a setting such as "size.longest_edge", which must be a positive integer."""
        value: Any = self.tower.processor
        for key in path.split("."):
            if not isinstance(value, dict):
                self._refuse(path, value)
            if (value := value.get(key)) is None:
                return default
        if type(value) is not int or not 0 < value < 2**31:
            self._refuse(path, value)
        return value

    def _refuse(self, key: str, value: Any) -> NoReturn:
        raise SourceError(
            f"The image processor's {key} is {value!r:.60}, which is not supported for this tower. "
            "Change it in preprocessor_config.json, or build with --text-only."
        )
